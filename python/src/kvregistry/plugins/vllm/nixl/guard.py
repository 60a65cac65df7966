"""Connects one of vLLM's NIXL workers to its peers through the registry, and keeps it from those that have ended."""

import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

from ....client import Client
from ....engine import Rank, Spec
from ...core.hooks import Changes
from ...core.peers import Gone, NotYet, Peer, PeerRefused, Peers
from ...core.settings import Settings
from . import records
from .side_channel import SideChannel

_log = logging.getLogger("kvregistry")

# The engine's loop reaches the worker's peers through these. Older releases lack those for sleep and checkpoints.
_STEPS = ("start_load_kv", "get_transfer_results", "unregister_kv_caches", "restore_kv_caches", "checkpoint_restore")
_DIAL_TIMEOUT = 2.0


class Guard:
    """Wraps the methods of a NixlPullConnectorWorker, until changes is closed.

    An idle engine does not step, and would keep a dead peer's memory mapped. So our threads drop and connect peers
    too, under a lock that every step holds; bind_device prepares them for NIXL. Nothing under the lock waits for the
    registry.
    """

    def __init__(
        self,
        worker: Any,
        settings: Settings,
        side_channel: SideChannel,
        bind_device: Callable[[], object],
        changes: Changes,
        client: Client | None = None,
    ) -> None:
        self._worker = worker
        self._side_channel = side_channel
        self._bind_device = bind_device
        self.warm = threading.Event()
        """Set it after warm-up. A handshake before that could disturb the capture of CUDA graphs."""
        self._asks_once = _needs_the_peers_word(worker)
        self._lock = threading.RLock()
        self._pending_drops: dict[str, str] = {}
        self._closed = False
        self.peers = Peers(
            settings,
            side="consumer",
            by="engine_id",
            drop=self._gone,
            connect=self._connect,
            is_isolated=handshake_is_isolated,
            rank=Rank(tp=worker.tp_rank),
            unique_keys=True,
            client=client,
        )
        changes.callback(self._close)
        changes.wrap(worker, "_nixl_handshake", self._handshake)
        changes.wrap(worker, "_read_blocks_for_req", self._read)
        for name in _STEPS:
            if hasattr(worker, name):
                changes.wrap(worker, name, self._step)

    def _close(self) -> None:
        """Leaves the worker alone from here on, so that it can shut down."""
        with self._lock:
            self._closed = True
        self.warm.set()
        self.peers.close()

    def _handshake(
        self, stock: Any, host: str, port: int, remote_tp_size: int, expected_engine_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        # vLLM runs this on its handshake thread.
        peer = self.peers.fetch(expected_engine_id)
        payloads = records.payloads(peer.workers, peer.engine.parallel.tp) if peer else {}
        with self._side_channel.answering(payloads, self._asks_once) as answers:
            result = stock(host, port, remote_tp_size, expected_engine_id, *args, **kwargs)
        generations = getattr(self._worker, "_remote_registration_generations", None)
        if peer and generations is not None:
            # Otherwise the first request would take what was loaded ahead for an older registration, and drop it.
            generations[peer.key] = max(generations.get(peer.key, 0), peer.workers[0].memory_epoch)
        _log.info(
            "kvregistry: the handshake with peer %s had %d answers from the registry and %d from the side channel",
            expected_engine_id,
            answers.from_registry,
            answers.from_peer,
        )
        return result

    def _connect(self, peer: Peer) -> None:
        host, port, sizes = peer.workers[0].host, peer.workers[0].ports["side_channel"], peer.engine.parallel
        self.warm.wait()
        if self._asks_once:
            # vLLM has one handshake thread, which a peer that cannot be reached would keep from requests for 5 s.
            socket.create_connection((host, port), _DIAL_TIMEOUT).close()
        with self._lock:
            if self._closed:
                return
            if peer.key in self._pending_drops:
                raise NotYet("its earlier memory is still in use")
            if getattr(self._worker, "_kv_unregistered", False):
                raise NotYet("this engine is asleep")
            self._bind_device()
            # Where PCP shards the cache, vLLM counts its ranks as TP ranks.
            tp_size = max(sizes.tp, sizes.dcp)
            handshake = self._worker._ensure_handshake(peer.key, host, port, tp_size, sizes.dcp, sizes.pp)
        if handshake is not None:
            # Callbacks run in order, so vLLM's own has recorded the peer by then.
            recorded = threading.Event()
            handshake.add_done_callback(lambda _: recorded.set())
            recorded.wait()
            with self._lock:
                self._drop_unused()  # An idle engine has no next step for the drops that this handshake held up.
            handshake.result()

    def _read(self, stock: Any, req_id: str, meta: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            self.peers.check(meta.remote.engine_id)
        except PeerRefused as refusal:
            _log.warning("request %s fails: %s", req_id, refusal)
            self._worker._failed_recv_reqs.put(req_id)
            return None
        return stock(req_id, meta, *args, **kwargs)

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


def handshake_is_isolated(own: Spec, peer: Spec) -> bool:
    """One handshake with a peer of another layout or backend makes the worker convert the KV of every peer."""
    return (own.kv.layout, own.kv.attention_backend) == (peer.kv.layout, peer.kv.attention_backend)


def _needs_the_peers_word(worker: Any) -> bool:
    """Reports whether a handshake must still ask the side channel once.

    The peer's clock tells vLLM that a request's blocks have been given up, and a peer that can sleep may be ahead of
    the registry. Only a vLLM that is known to need neither, as 0.32 in one direction, does without.
    """
    clock_unused = hasattr(worker, "_is_turn2_read_expired") and not getattr(
        worker, "_bidirectional_kv_xfer_enabled", True
    )
    return not clock_unused or hasattr(worker, "_remote_registration_generations")
