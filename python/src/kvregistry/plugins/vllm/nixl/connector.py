"""What the plug-in adds to vLLM's connector class: the scheduler publishes every rank, and each worker is guarded."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable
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

from ...core.agent import Report
from ...core.hooks import Changes, Hooks, HooksDiffer, or_stock, require
from ...core.publisher import Publisher, publisher_of
from ...core.settings import Settings
from .. import describe
from . import records
from .guard import Guard
from .side_channel import SideChannel

_log = logging.getLogger("kvregistry")

Payloads = dict[tuple[int, int], Any]
"""Each worker's NixlHandshakePayload, by stage and rank."""

# A worker whose plug-in has started tells the scheduler so, with its boot id under this key. Under an agent the id is
# empty. vLLM ignores unknown keys.
_STARTED = "kvregistry_boot_id"

CONNECTOR = Hooks(
    methods={"set_xfer_handshake_metadata_pp_aware": ("metadata",), "get_handshake_metadata": (), "shutdown": ()}
)
SCHEDULER = Hooks(
    methods={"shutdown": ()}, attributes=("engine_id", "side_channel_host", "side_channel_port", "_stop_event")
)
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
    """Goes before the stock pull connector among a class's bases.

    The workers start first. The scheduler publishes only if all of them have, and their guards do nothing until then.
    """

    connector_scheduler: Any
    connector_worker: Any
    engine_id: str

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        self._config = vllm_config
        self._settings: Settings | None = None  # None while the plug-in is off
        self._publisher: Publisher | Report | None = None
        self._guard: Guard | None = None
        self._id_suffix = uuid.uuid4().hex[:12]
        self._stock().__init__(vllm_config, role, kv_cache_config)
        with self._or_stock() as self._changes:
            self._hybrid = bool(kv_cache_config.has_mamba_layers)
            settings, worker = records.settings(vllm_config), self.connector_worker
            if worker is not None and settings.role != "prefill":
                require(worker, WORKER)
                side_channel = SideChannel.install(base_worker, msgspec.msgpack)
                self._guard = Guard(worker, settings, side_channel, self._bind_device, self._changes)
            self._settings = settings

    def get_handshake_metadata(self) -> Any:
        """vLLM asks each worker for this after warm-up. One that waits for a checkpoint's restore has none yet."""
        payload = self._stock().get_handshake_metadata()
        if self._settings is not None and payload is not None:
            with self._or_stock():
                payload = _with_fields(payload, _fields(payload) | {_STARTED: self._settings.boot_id})
                if self._guard is not None:
                    self._guard.warm.set()
        return payload

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Payloads, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this with every rank's record after warm-up, after sleep and after a checkpoint's restore."""

        def serve(payloads: Payloads) -> None:
            self._stock().set_xfer_handshake_metadata_pp_aware(payloads, *args, **kwargs)

        settings, renamed = self._settings, None
        if settings is not None and metadata:
            with self._or_stock() as changes:
                require(self, Hooks(attributes=("engine_id",)))
                require(self.connector_scheduler, SCHEDULER)
                changes.callback(self._turn_off)
                renamed = self._rename(settings, metadata)
        # The side channel must listen before anyone is told of it.
        serve(renamed or metadata)
        if settings is not None and renamed:
            with self._or_stock() as changes:
                changes.callback(self._serve_as_stock, serve, metadata)
                self._publish(settings, renamed, changes)

    def shutdown(self) -> None:
        if self._publisher is not None:
            self._publisher.close()
        self._changes.close()
        self._stock().shutdown()

    def _or_stock(self) -> contextlib.AbstractContextManager[Changes]:
        return or_stock(describe("NixlConnector"))

    def _stock(self) -> Any:
        return super()

    def _rename(self, settings: Settings, metadata: Payloads) -> Payloads:
        """Gives the boot an engine id of its own, since peers cache by it and a configured one outlives restarts.

        Peers learn the id only from the scheduler. A restored checkpoint has another id of vLLM's, and so of ours.
        """
        engine_id, renamed = f"{self.engine_id}-{self._id_suffix}", {}
        for (stage, rank), payload in metadata.items():
            fields = _fields(payload)
            if fields.pop(_STARTED, None) != settings.boot_id:
                raise HooksDiffer(f"it has not started for this boot in the worker of stage {stage} and rank {rank}")
            renamed[stage, rank] = _with_fields(payload, fields | {"engine_id": engine_id})
        self.connector_scheduler.engine_id = engine_id
        return renamed

    def _turn_off(self) -> None:
        self._settings = None
        if self.connector_scheduler.engine_id != self.engine_id:
            self.connector_scheduler.engine_id = self.engine_id

    def _serve_as_stock(self, serve: Callable[[Payloads], None], metadata: Payloads) -> None:
        self._turn_off()
        # In vLLM 0.32 a running listener keeps the payloads that it started with.
        self.connector_scheduler.shutdown()
        self.connector_scheduler._stop_event.clear()
        serve(metadata)

    def _publish(self, settings: Settings, payloads: Payloads, changes: Changes) -> None:
        scheduler = self.connector_scheduler
        found = [
            records.Record(
                stage=stage,
                rank=rank,
                compatibility_hash=payload.compatibility_hash,
                metadata=_fields(payload),
                payload=msgspec.msgpack.encode(payload),
            )
            for (stage, rank), payload in payloads.items()
        ]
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
        if not settings.endpoint and not settings.agent:
            _log.warning("%s has no endpoint, so routers cannot use it: set KVREGISTRY_ENDPOINT", settings.name)
        spec = records.spec(self._config, settings, found[0], version=vllm.__version__, hybrid=self._hybrid)
        publisher = changes.own(publisher_of(settings, spec, workers))
        publisher.start()
        self._publisher = publisher

    def _bind_device(self) -> None:
        if not self.connector_worker.use_host_buffer:
            current_platform.set_device(self.connector_worker.device_id)


def _fields(payload: Any) -> dict[str, Any]:
    return dict(msgspec.msgpack.decode(payload.agent_metadata_bytes))


def _with_fields(payload: Any, fields: dict[str, Any]) -> Any:
    return dataclasses.replace(payload, agent_metadata_bytes=msgspec.msgpack.encode(fields))
