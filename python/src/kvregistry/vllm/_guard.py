"""Keeps one of vLLM's NIXL workers away from peers that have ended."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from ..client import Client
from ..plugins.peers import Gone, PeerRefused, Peers
from ..plugins.settings import Settings

_log = logging.getLogger("kvregistry")

# The engine's loop reaches the worker's peers through these. The last two came with sleep mode, in vLLM 0.33.
_STEPS = ("start_load_kv", "get_transfer_results", "unregister_kv_caches", "restore_kv_caches")


class Guard:
    """Wraps the methods of a NixlPullConnectorWorker, in place.

    An idle engine does not step, and would keep a dead peer's memory mapped. So the watch's thread drops peers too,
    under a lock that every step holds; bind_device prepares that thread for NIXL. Nothing under the lock waits for
    the registry.
    """

    def __init__(self, worker: Any, client: Client, settings: Settings, bind_device: Callable[[], object]) -> None:
        self._worker = worker
        self._bind_device = bind_device
        self._lock = threading.RLock()
        self._pending_drops: dict[str, str] = {}
        self._closed = False
        self.peers = Peers(settings, side="consumer", by="engine_id", drop=self._gone, unique_keys=True, client=client)

        self._stock_handshake, worker._nixl_handshake = worker._nixl_handshake, self._handshake
        self._stock_read, worker._read_blocks_for_req = worker._read_blocks_for_req, self._read
        for name in _STEPS:
            if hasattr(worker, name):
                setattr(worker, name, functools.partial(self._step, getattr(worker, name)))

    def close(self) -> None:
        """Leaves the worker alone from here on, so that it can shut down."""
        with self._lock:
            self._closed = True
        self.peers.close()

    def _handshake(
        self, host: str, port: int, remote_tp_size: int, expected_engine_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        # vLLM runs this on its handshake thread.
        self.peers.fetch(expected_engine_id)
        return self._stock_handshake(host, port, remote_tp_size, expected_engine_id, *args, **kwargs)

    def _read(self, req_id: str, meta: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            self.peers.check(meta.remote.engine_id)
        except PeerRefused as refusal:
            _log.warning("request %s fails: %s", req_id, refusal)
            self._worker._failed_recv_reqs.put(req_id)
            return None
        return self._stock_read(req_id, meta, *args, **kwargs)

    def _step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            result = stock(*args, **kwargs)
            self._drop_unused()
            return result

    def _gone(self, gone: Gone) -> None:
        worker, engine_id, why = self._worker, gone.key, gone.why
        with self._lock:
            with worker._handshake_lock:
                if engine_id not in worker._remote_agents and engine_id not in worker._handshake_futures:
                    return
            self._pending_drops[engine_id] = why
            self._bind_device()
            self._drop_unused()

    def _drop_unused(self) -> None:
        if not self._pending_drops or self._closed:
            return
        worker = self._worker
        # A handshake, with whichever peer, is inside NIXL on another thread. None can start while the lock is held.
        with worker._handshake_lock:
            if worker._handshake_futures:
                return
        reading = {meta.remote.engine_id for meta in worker._recving_metadata.values() if meta.remote is not None}
        for engine_id in self._pending_drops.keys() - reading:
            why = self._pending_drops.pop(engine_id)
            if engine_id not in worker._remote_agents:
                continue
            try:
                worker._cleanup_remote_engine(engine_id, log_eviction=False)
            except Exception:
                _log.exception("kvregistry could not drop peer %s", engine_id)
            else:
                _log.info("kvregistry dropped peer %s: %s", engine_id, why)
