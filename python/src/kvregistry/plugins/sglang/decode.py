"""A decode rank's prefills, which SGLang knows by the bootstrap address in each request."""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from ...engine import Rank, Spec
from ..core.hooks import Changes, Hooks, require
from ..core.peers import Gone, Peer, PeerRefused, Peers
from ..core.settings import Settings
from . import ending

_log = logging.getLogger("kvregistry")

RECEIVER_HOOKS = Hooks(
    methods={
        "__init__": ("mgr", "bootstrap_addr", "bootstrap_room"),
        "init": ("prefill_dp_rank",),
        "_get_bootstrap_info_from_server": ("prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank"),
        "_setup_bootstrap_infos": (),
        "failure_exception": (),
        "clear": (),
    }
)
_MANAGER_HOOKS = Hooks(
    methods={
        "try_ensure_parallel_info": ("bootstrap_addr",),
        "has_parallel_info": ("bootstrap_addr",),
        "_handle_node_failure": ("failed_bootstrap_addr",),
        "record_failure": ("bootstrap_room", "failure_reason"),
        "update_status": ("bootstrap_room", "status"),
    },
    attributes=(
        *("prefill_info_table", "connection_pool", "connection_lock", "session_pool", "session_pool_lock"),
        *("addr_to_rooms_tracker", "request_status"),
    ),
)
_RESET_SECONDS = 1.0
_TARGETS = ("target_tp_rank", "target_tp_ranks", "target_cp_ranks", "target_pp_ranks")


def extend(receiver_class: Any, changes: Changes) -> None:
    """SGLang makes a receiver for each request. One whose manager has no Prefills stays as stock."""
    stock_create, stock_init = receiver_class.__init__, receiver_class.init
    stock_route = receiver_class._get_bootstrap_info_from_server

    @functools.wraps(stock_create)
    def create(receiver: Any, mgr: Any, *args: Any, **kwargs: Any) -> None:
        stock_create(receiver, mgr, *args, **kwargs)
        if hasattr(mgr, "kvregistry"):
            mgr.kvregistry.admit(receiver)

    @functools.wraps(stock_init)
    def init(receiver: Any, *args: Any, **kwargs: Any) -> None:
        prefills = getattr(receiver.kv_mgr, "kvregistry", None)
        with prefills.lock if prefills else contextlib.nullcontext():
            stock_init(receiver, *args, **kwargs)

    @functools.wraps(stock_route)
    def route(receiver: Any, dp: int, cp: int, tp: int, pp: int, *args: Any, **kwargs: Any) -> Any:
        prefills = getattr(receiver.kv_mgr, "kvregistry", None)
        known = prefills and prefills.route(receiver.bootstrap_addr, Rank(dp=dp, pp=pp, tp=tp, pcp=cp))
        ask, began = functools.partial(stock_route, receiver, dp, cp, tp, pp, *args, **kwargs), time.monotonic()
        found = known or ask()
        # SGLang keeps its connection to an address for ever, and a host that has since lost power resets it.
        return ask() if prefills and not found and time.monotonic() - began < _RESET_SECONDS else found

    changes.set(receiver_class, "__init__", create)
    changes.set(receiver_class, "init", init)
    changes.set(receiver_class, "_get_bootstrap_info_from_server", route)


def handshake_is_isolated(own: Spec, peer: Spec) -> bool:
    """A prefill allocates buffers of many GiB when a rank with DCP introduces itself, or loses its control thread."""
    return own.parallel.dcp == peer.parallel.dcp == 1


class Prefills:
    """Takes over some of one manager's methods. A room is SGLang's id of a request's transfer."""

    def __init__(self, manager: Any, receiver_class: Any, settings: Settings, rank: Rank, changes: Changes) -> None:
        require(manager, _MANAGER_HOOKS)
        self._manager, self._receiver_class = manager, receiver_class
        self._stock_ensure = manager.try_ensure_parallel_info
        self._own_rooms = itertools.count(-1, -1)  # No request has a negative one.
        self._detached = threading.Event()
        # Keeps a drop out of a request's handshake. Only the scheduler's own thread holds it over the network.
        self.lock = threading.RLock()
        self.peers = changes.own(
            Peers(
                settings,
                side="consumer",
                by="bootstrap",
                rank=rank,
                drop=self._drop,
                connect=self._connect,
                is_isolated=handshake_is_isolated,
            )
        )
        self._prober = ending.Prober(self.peers, self._detached)
        changes.set(manager, "kvregistry", self)
        changes.set(manager, "try_ensure_parallel_info", self._ensure)
        changes.set(manager, "has_parallel_info", manager.prefill_info_table.__contains__)

    def detach(self) -> None:
        with self.lock:
            self._detached.set()

    def admit(self, receiver: Any) -> None:
        """Fails a request whose prefill is dead or incompatible."""
        try:
            self.peers.check(receiver.bootstrap_addr)
        except PeerRefused as refusal:
            self._fail([receiver.bootstrap_room], str(refusal))
            receiver.conclude_state = KVPoll.Failed

    def route(self, key: str, rank: Rank) -> dict[str, Any] | None:
        """Returns what the bootstrap server would say of a prefill's rank, or None if it must be asked."""
        # A successor has the same key and other ports, so an answer from before an outage is of no use.
        if not self.peers.watch.table.settled:
            return None
        try:
            peer = self.peers.get(key, rank.dp)
        except PeerRefused:
            return None
        for worker in peer.workers if peer else ():
            if worker.rank == rank and "zmq" in worker.ports:
                return {"rank_ip": worker.host, "rank_port": worker.ports["zmq"], "pp_rank": rank.pp}
        return None

    def _ensure(self, bootstrap_addr: str) -> bool:
        """Fails the waiting requests for a mismatch, of which stock SGLang's scheduler dies."""
        try:
            self.peers.check(bootstrap_addr)
            return bool(self._stock_ensure(bootstrap_addr))
        except Exception as error:
            self._fail(list(self._manager.addr_to_rooms_tracker.get(bootstrap_addr, ())), str(error))
            return False

    def _connect(self, peer: Peer) -> None:
        """Does a first request's part of the handshake: gets the topology, and sends this rank's KV addresses."""
        manager, key = self._manager, peer.key
        with self.lock:
            if self._detached.is_set():
                return
            cached = {port for _, port in self._cached_ranks(f"{key}_{peer.dp}")}
            if cached and cached.isdisjoint(worker.ports.get("zmq") for worker in peer.workers):
                self._forget(key, f"boot {peer.engine.boot_id} of {peer.engine.name} has its address now")
        if not self._stock_ensure(key):
            raise ConnectionError("its bootstrap server gives no topology that this engine can use")
        receiver = self._receiver_class(manager, key, next(self._own_rooms))
        try:
            receiver.abort_notified = True  # The prefill never hears of this room.
            receiver.prefill_info, receiver.prefill_dp_rank = manager.prefill_info_table[key], peer.dp
            for name in _TARGETS:
                setattr(receiver, name, getattr(receiver.prefill_info, name))
            if receiver.conclude_state is None and not self._detached.is_set():
                receiver._setup_bootstrap_infos()
            if manager.request_status.get(receiver.bootstrap_room) == KVPoll.Failed:
                receiver.failure_exception()
        finally:
            receiver.clear()

    def _drop(self, gone: Gone) -> None:
        key = gone.key
        with self.lock:
            ranks = self._cached_ranks(key)
            if not ranks and key in self._manager.prefill_info_table and gone.for_good:
                self._forget(key, gone.why)
        if ranks:
            self._prober.drop_when_dead(gone, ranks[0], functools.partial(self._drop_dead, gone, ranks[0]))

    def _drop_dead(self, gone: Gone, rank: tuple[str, int]) -> bool:
        with self.lock:
            if rank in self._cached_ranks(gone.key):  # Otherwise the key is a successor's by now.
                self._forget(gone.key, gone.why)
        return True

    def _forget(self, key: str, why: str) -> None:
        manager = self._manager
        if self._detached.is_set():
            return
        # Taken first, so that they fail with our reason and not with SGLang's.
        rooms = list(manager.addr_to_rooms_tracker.pop(key, ()))
        manager._handle_node_failure(key)
        with manager.session_pool_lock:
            manager.session_pool.pop(key, None)
        self._fail(rooms, f"kvregistry dropped prefill {key}: {why}")
        _log.info("kvregistry dropped prefill %s: %s", key, why)

    def _cached_ranks(self, prefix: str) -> list[tuple[str, int]]:
        """The pool's keys are the bootstrap address, the DP rank and further ranks, joined by underscores."""
        with self._manager.connection_lock:
            entries = [ranks for name, ranks in self._manager.connection_pool.items() if name.startswith(f"{prefix}_")]
        return [(rank["rank_ip"], int(rank["rank_port"])) for ranks in entries for rank in ranks]

    def _fail(self, rooms: Iterable[int], why: str) -> None:
        for room in rooms:
            if self._manager.request_status.get(room) not in (None, KVPoll.Failed, KVPoll.Success):
                self._manager.record_failure(room, why)
                self._manager.update_status(room, KVPoll.Failed)
