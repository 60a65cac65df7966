"""What the plug-in adds to vLLM's connector class: the scheduler publishes every rank, and each worker is guarded."""

import contextlib
import dataclasses
import logging
import uuid
from typing import Any

import msgspec
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
    NixlAgentMetadata,
    NixlHandshakePayload,
    RemoteMeta,
    ReqMeta,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.platforms import current_platform

from ...client import Client
from ..hooks import Hooks, or_stock, require
from ..publisher import Publisher
from ..settings import Settings
from ..vllm import describe
from . import records
from .guard import Guard
from .side_channel import SideChannel

_log = logging.getLogger("kvregistry")

CONNECTOR = Hooks(
    methods={"set_xfer_handshake_metadata_pp_aware": ("metadata",), "get_handshake_metadata": (), "shutdown": ()}
)
SCHEDULER = Hooks(attributes=("engine_id", "side_channel_host", "side_channel_port"))
WORKER_CLASS = Hooks(
    methods={
        "start_load_kv": (),
        "get_transfer_results": (),
        "shutdown": (),
        "_nixl_handshake": ("host", "port", "remote_tp_size", "expected_engine_id"),
        "_ensure_handshake": ("engine_id", "host", "port", "tp_size", "dcp_size", "pp_size"),
        "_read_blocks_for_req": ("req_id", "meta"),
        "_cleanup_remote_engine": ("engine_id", "log_eviction"),
    },
)
WORKER_MODULE = Hooks(attributes=("zmq_ctx",))
WORKER = Hooks(
    attributes=(
        "_remote_agents",
        "_handshake_futures",
        "_handshake_lock",
        "_recving_metadata",
        "_failed_recv_reqs",
        "device_id",
        "tp_rank",
        "use_host_buffer",
    ),
)
REQUEST = Hooks(attributes=("remote",))
REMOTE = Hooks(attributes=("engine_id",))
PAYLOAD = Hooks(attributes=("compatibility_hash", "agent_metadata_bytes"))
AGENT_METADATA = Hooks(
    attributes=("engine_id", "kv_caches_base_addr", "block_lens", "block_size", "kv_cache_layout", "attn_backend_name")
)


def check_classes(stock: type) -> None:
    """Checks all that can be checked without an instance, so that the engine's processes come to one answer."""
    require(stock, CONNECTOR)
    require(NixlPullConnectorWorker, WORKER_CLASS)
    require(base_worker, WORKER_MODULE)
    require(NixlHandshakePayload, PAYLOAD)
    require(NixlAgentMetadata, AGENT_METADATA)
    require(ReqMeta, REQUEST)
    require(RemoteMeta, REMOTE)


class Plugin:
    """Goes before the stock pull connector among a class's bases."""

    connector_scheduler: Any
    connector_worker: Any
    engine_id: str

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        self._config = vllm_config
        self._settings: Settings | None = None
        self._publisher: Publisher | None = None
        self._guard: Guard | None = None
        with self._starting():
            self._hybrid = bool(kv_cache_config.has_mamba_layers)
            self._settings = records.settings(vllm_config)
        self._stock().__init__(vllm_config, role, kv_cache_config)
        # Peers cache by engine id, and vLLM keeps a configured one across restarts. They learn it only from the
        # scheduler, so changing it there needs no agreement among the workers.
        self._boot_engine_id = f"{self.engine_id}-{uuid.uuid4().hex[:12]}"

        settings, worker = self._settings, self.connector_worker
        if settings is not None and worker is not None and settings.role != "prefill":
            with self._starting():
                require(worker, WORKER)
                side_channel = SideChannel.install(base_worker, msgspec.msgpack)
                self._guard = Guard(worker, settings, side_channel, self._bind_device)

    def get_handshake_metadata(self) -> Any:
        """vLLM asks each worker for this after warm-up."""
        if self._guard is not None:
            self._guard.warm.set()
        return self._stock().get_handshake_metadata()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any], *args: Any, **kw: Any) -> None:
        """vLLM calls this with every rank's record after warm-up, and again when memory is registered anew."""
        found: list[records.Record] = []
        if self._settings is not None:
            with self._starting():
                require(self.connector_scheduler, SCHEDULER)
                metadata, found = self._renamed(metadata)
                self.engine_id = self.connector_scheduler.engine_id = self._boot_engine_id
        # The side channel must listen before anyone is told of it.
        self._stock().set_xfer_handshake_metadata_pp_aware(metadata, *args, **kw)
        if self._settings is not None and found:
            with self._starting():
                self._publish(self._settings, found)

    def shutdown(self) -> None:
        if self._publisher is not None:
            self._publisher.close()
        if self._guard is not None:
            self._guard.close()
        self._stock().shutdown()

    def _starting(self) -> contextlib.AbstractContextManager[None]:
        """Says what becomes of an error in our start-up code."""
        return or_stock(describe("NixlConnector"))

    def _stock(self) -> Any:
        return super()

    def _renamed(self, metadata: dict[tuple[int, int], Any]) -> tuple[dict[tuple[int, int], Any], list[records.Record]]:
        renamed, found = {}, []
        for (stage, rank), payload in metadata.items():
            fields = msgspec.msgpack.decode(payload.agent_metadata_bytes) | {"engine_id": self._boot_engine_id}
            renamed[stage, rank] = dataclasses.replace(payload, agent_metadata_bytes=msgspec.msgpack.encode(fields))
            found.append(
                records.Record(
                    stage=stage,
                    rank=rank,
                    compatibility_hash=payload.compatibility_hash,
                    metadata=fields,
                    payload=msgspec.msgpack.encode(renamed[stage, rank]),
                )
            )
        return renamed, found

    def _publish(self, settings: Settings, found: list[records.Record]) -> None:
        scheduler = self.connector_scheduler
        workers = records.workers(
            found,
            self._config.parallel_config.tensor_parallel_size,
            scheduler.side_channel_host,
            scheduler.side_channel_port,
            memory_epoch=getattr(scheduler, "_registration_generation", 0),
        )
        if self._publisher is not None:
            self._publisher.update(workers)
            return
        spec = records.spec(
            self._config,
            settings,
            found[0],
            version=vllm.__version__,
            hybrid=self._hybrid,
            pipeline_pull=hasattr(NixlPullConnectorWorker, "_check_remote_pp_supported"),
        )
        self._publisher = Publisher(Client(), settings, spec, workers)
        if not settings.endpoint:
            _log.warning("%s has no endpoint, so routers cannot use it: set KVREGISTRY_ENDPOINT", settings.name)

    def _bind_device(self) -> None:
        if not self.connector_worker.use_host_buffer:
            current_platform.set_device(self.connector_worker.device_id)
