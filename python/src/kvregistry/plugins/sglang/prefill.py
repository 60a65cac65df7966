"""A prefill rank's decoders, which introduce themselves by the address of their ZMQ socket and a Mooncake session."""

import functools
import logging
import threading
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from ...engine import Rank
from ..core.hooks import Changes, Hooks, require
from ..core.peers import Gone, Peer, PeerRefused, Peers, address
from ..core.settings import Settings
from . import ending

_log = logging.getLogger("kvregistry")

_BY_SESSION = ("decode_kv_args_table", "_peers", "state_layout_rejections")
_MANAGER_HOOKS = Hooks(
    methods={
        "_on_register": ("decode_kv_args",),
        "_on_transfer": ("info",),
        "_connect": ("endpoint", "is_ipv6"),
        "_unblacklist_session": ("session_id",),
        "conclude_failure": ("bootstrap_room", "failure_reason", "targets"),
    },
    attributes=(
        *_BY_SESSION,
        *("session_lock", "failed_sessions", "state_strides_validated", "_peer_sessions", "_peer_wire_versions"),
        *("_socket_lock", "_socket_cache", "_monitor_cache", "_socket_send_locks"),
        *("transfer_infos", "request_status", "_staging_outstanding"),
    ),
)


class Decoders:
    """Takes over some of one manager's methods. They run on its control thread, and none on the scheduler's."""

    def __init__(self, manager: Any, settings: Settings, rank: Rank, changes: Changes) -> None:
        require(manager, _MANAGER_HOOKS)
        self._manager = manager
        self._refused: dict[str, str] = {}
        self._detached = threading.Event()
        # Keeps a decoder's messages apart from its drop.
        self._lock = threading.Lock()
        self.peers = changes.own(
            Peers(settings, side="producer", by="zmq", rank=rank, drop=self._drop, connect=self._connect)
        )
        self._prober = ending.Prober(self.peers, self._detached)
        changes.wrap(manager, "_on_register", self._on_register)
        changes.wrap(manager, "_on_transfer", self._on_transfer)

    def detach(self) -> None:
        with self._lock:
            self._detached.set()

    def _on_register(self, stock: Any, decoder: Any) -> None:
        with self._lock:
            stock(decoder)
        self._refusal(_key(decoder))

    def _on_transfer(self, stock: Any, request: Any) -> None:
        manager, session = self._manager, request.mooncake_session_id
        why = self._refusal(_key(request))
        with self._lock:
            # The transfer worker fails a room for either mark. It would die of a session that it does not know.
            with manager.session_lock:
                if session not in manager.decode_kv_args_table:
                    manager.failed_sessions.add(session)
                earlier = self._refused.pop(session, None)
                if earlier and manager.state_layout_rejections.get(session) == earlier:
                    del manager.state_layout_rejections[session]
                if why:
                    self._refused[session] = why
                    manager.state_layout_rejections.setdefault(session, why)
            stock(request)

    def _refusal(self, key: str) -> str:
        """Says why a decoder is incompatible. Asking also has the watch learn a later rank's key."""
        try:
            self.peers.get(key)
        except PeerRefused as refusal:
            if self.peers.watch.find(key):  # A rank that has just sent a message is not dead.
                return str(refusal)
        return ""

    def _connect(self, peer: Peer) -> None:
        """Opens the socket for a transfer's status."""
        for worker in peer.workers:
            if "zmq" not in worker.ports:
                continue
            with self._lock:
                if not self._detached.is_set():
                    self._manager._connect(f"tcp://{address(worker.host, worker.ports['zmq'])}", ":" in worker.host)

    def _drop(self, gone: Gone) -> None:
        with self._lock:
            held = self._sessions(gone.key) or f"tcp://{gone.key}" in self._manager._socket_cache
        if held:
            host, _, port = gone.key.rpartition(":")
            rank = host.strip("[]"), int(port)
            self._prober.drop_when_dead(gone, rank, functools.partial(self._try_drop, gone, rank, set()))

    def _try_drop(self, gone: Gone, rank: tuple[str, int], rooms: set[int]) -> bool:
        """Fails the decoder's requests, and forgets it once no transfer worker is writing to it."""
        manager = self._manager
        with self._lock:
            if self._detached.is_set():
                return True
            for room, requests in list(manager.transfer_infos.items()):
                if any(_key(request) == gone.key for request in list(requests.values())):
                    rooms.add(room)
                    if manager.request_status.get(room) != KVPoll.Success:
                        why = f"kvregistry dropped decoder {gone.key}: {gone.why}"
                        manager.conclude_failure(bootstrap_room=room, failure_reason=why, targets=[])
            if any(manager._staging_outstanding.get(room) for room in rooms):
                return False
            self._forget_sessions(gone.key, rank)
        self._close_socket(f"tcp://{gone.key}")
        _log.info("kvregistry dropped decoder %s: %s", gone.key, gone.why)
        return True

    def _forget_sessions(self, key: str, rank: tuple[str, int]) -> None:
        manager = self._manager
        manager._peer_sessions.pop(rank, None)
        (manager._peer_wire_versions or {}).pop(rank, None)
        with manager.session_lock:
            for session in self._sessions(key):
                manager._unblacklist_session(session)
                manager.state_strides_validated.discard(session)
                for table in (self._refused, *(getattr(manager, name) for name in _BY_SESSION)):
                    table.pop(session, None)

    def _close_socket(self, endpoint: str) -> None:
        manager = self._manager
        with manager._socket_lock:
            sockets = [cache.pop(endpoint, None) for cache in (manager._socket_cache, manager._monitor_cache)]
            sending = manager._socket_send_locks.pop(endpoint, None) or threading.Lock()
        with sending:
            for each in filter(None, sockets):
                each.close(linger=0)

    def _sessions(self, key: str) -> list[str]:
        """A successor may have the same session, which then has another key."""
        return [session for session, decoder in self._manager.decode_kv_args_table.items() if _key(decoder) == key]


def _key(message: Any) -> str:
    return address(message.endpoint, message.dst_port)
