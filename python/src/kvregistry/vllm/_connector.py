"""The connector class. This is the only module that imports vLLM."""

import dataclasses
import logging
import uuid
from typing import Any

import vllm

from ..client import Client
from ..plugins import log_through, nixl_records
from ..plugins.hooks import Hooks, require
from ..plugins.publisher import Publisher
from . import _hooks
from ._guard import Guard

try:
    import msgspec
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlConnector as StockConnector
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
        NixlAgentMetadata,
        NixlHandshakePayload,
        RemoteMeta,
        ReqMeta,
    )
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
    from vllm.platforms import current_platform
except ImportError as error:
    raise _hooks.UnsupportedVllm(vllm.__version__, str(error)) from error

_log = logging.getLogger("kvregistry")

# vLLM has one handshake thread for all peers, so a registry that hangs must not hold it for long.
_CHECK_TIMEOUT = 2.0


class NixlConnector(StockConnector):  # type: ignore[misc]
    """The stock pull connector, which also registers its engine and follows its peers.

    It keeps the stock name because vLLM's own start-up checks look for it.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        log_through("vllm")
        _require(StockConnector, _hooks.CONNECTOR)
        _require(NixlHandshakePayload, _hooks.PAYLOAD)
        _require(NixlAgentMetadata, _hooks.AGENT_METADATA)
        _require(ReqMeta, _hooks.REQUEST)
        _require(RemoteMeta, _hooks.REMOTE)
        with _hooks.reading(vllm.__version__):
            self._settings = nixl_records.settings(vllm_config)
            self._hybrid = bool(kv_cache_config.has_mamba_layers)
        self._publisher: Publisher | None = None
        self._guard: Guard | None = None
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = vllm_config

        if self.connector_worker is not None:
            _require(self.connector_worker, _hooks.WORKER)
            if self._settings.role != "prefill":
                client = Client(timeout=_CHECK_TIMEOUT)
                self._guard = Guard(self.connector_worker, client, self._settings, self._bind_device)
            return
        _require(self.connector_scheduler, _hooks.SCHEDULER)
        self._client = Client()
        # Peers cache by engine id, and vLLM keeps a configured one across restarts. They learn it only from the
        # scheduler, so changing it here needs no agreement among the workers.
        self.engine_id: str = f"{self.engine_id}-{uuid.uuid4().hex[:12]}"
        self.connector_scheduler.engine_id = self.engine_id
        if not _hooks.is_tested(vllm.__version__):
            _log.warning("kvregistry.vllm was not tested with vLLM %s, whose hooks look right", vllm.__version__)
        if not self._settings.endpoint:
            _log.warning("%s has no endpoint, so routers cannot use it: set KVREGISTRY_ENDPOINT", self._settings.name)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any], *args: Any, **kw: Any) -> None:
        """vLLM calls this with every rank's record after warm-up, and again when memory is registered anew."""
        renamed, records = {}, []
        for (stage, rank), payload in metadata.items():
            fields = msgspec.msgpack.decode(payload.agent_metadata_bytes) | {"engine_id": self.engine_id}
            renamed[stage, rank] = dataclasses.replace(payload, agent_metadata_bytes=msgspec.msgpack.encode(fields))
            records.append(
                nixl_records.Record(
                    stage=stage,
                    rank=rank,
                    compatibility_hash=payload.compatibility_hash,
                    metadata=fields,
                    payload=msgspec.msgpack.encode(renamed[stage, rank]),
                )
            )
        # The side channel must listen before anyone is told of it.
        super().set_xfer_handshake_metadata_pp_aware(renamed, *args, **kw)
        if records:
            with _hooks.reading(vllm.__version__):
                self._publish(records)

    def shutdown(self) -> None:
        if self._publisher is not None:
            self._publisher.close()
        if self._guard is not None:
            self._guard.close()
        super().shutdown()

    def _publish(self, records: list[nixl_records.Record]) -> None:
        scheduler, tp_size = self.connector_scheduler, self._config.parallel_config.tensor_parallel_size
        workers = nixl_records.workers(records, tp_size, scheduler.side_channel_host, scheduler.side_channel_port)
        if self._publisher is not None:
            self._publisher.registration.update(workers=workers)
            return
        spec = nixl_records.spec(
            self._config,
            self._settings,
            records[0],
            version=vllm.__version__,
            hybrid=self._hybrid,
            pipeline_pull=hasattr(NixlPullConnectorWorker, "_check_remote_pp_supported"),
        )
        self._publisher = Publisher(self._client, self._settings, spec, workers)

    def _bind_device(self) -> None:
        if not self.connector_worker.use_host_buffer:
            current_platform.set_device(self.connector_worker.device_id)


def _require(target: object, hooks: Hooks) -> None:
    with _hooks.reading(vllm.__version__):
        require(target, hooks)
