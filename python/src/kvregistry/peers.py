"""Peers' addresses, cached for as long as a table shows their boot and version."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from . import _fork
from ._callbacks import Callbacks
from ._fetch import Query, can_look_up, fetch
from ._fleet import Change
from ._holds import Holds
from ._subscription import SubscribedTable
from .client import Client
from .engine import Rank, Summary, Worker
from .errors import Down, Invalid, NotFound, RegistryError, Superseded, VersionChanged
from .replies import Handshake, Lookup
from .table import Table

L = TypeVar("L", bound=Lookup)
_Key = tuple[Any, ...]
"""A query's arguments. The first is the asker's name, or None for a lookup."""
_Drops = list[Callable[[], None]]
"""To be called once the table's lock is released."""


@dataclass(frozen=True)
class Drop:
    """Tells the cache's user to forget one boot at one version."""

    engine: Summary
    """The peer as it was looked up."""
    workers: tuple[Worker, ...]
    """Every worker of it that the cache has handed out, in rank order."""
    reason: str
    """Why the boot ended; or "version_changed"; or "cache_full" for a live peer that the cache no longer follows."""


@dataclass(frozen=True)
class CacheStats:
    peers: int
    entries: int
    bytes: int
    hits: int
    misses: int


@dataclass(eq=False)
class _Peer:
    """One boot at one version, and the replies that came from it."""

    engine: Summary
    unfollow: Callable[[], None]
    replies: dict[_Key, None] = field(default_factory=dict)  # oldest first
    workers: dict[Rank, Worker] = field(default_factory=dict)


@dataclass(frozen=True)
class _Entry:
    reply: Any
    peer: _Peer
    size: int
    unfollow_asker: Callable[[], None]


class PeerCache:
    """An LRU of lookups and handshakes, for the boots and versions that its table shows. A hit touches no network.

    on_drop is called once for each peer that leaves the cache, after its last holder has let go. It runs on a thread
    of the cache or on the caller's, with no lock held, and the lookup that fetches a successor waits for it.
    close() does not call it. A forked child starts empty.

    The watch follows only the engines that the cache has replies from or for. Reading table, or giving on_change,
    which gets the table's changes, makes it follow the whole namespace.
    """

    def __init__(
        self,
        client: Client,
        *,
        max_entries: int = 16384,
        max_bytes: int = 256 << 20,
        on_drop: Callable[[Drop], object] | None = None,
        on_change: Callable[[Change], object] | None = None,
        silence: float = 12.0,
    ) -> None:
        if max_entries < 1 or max_bytes < 1:
            raise Invalid(f"max_entries is {max_entries} and max_bytes is {max_bytes}: want at least 1 of each")
        self._client = client
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._on_drop, self._on_change = on_drop, on_change
        self._closed = False
        self._after_fork()
        self._table = SubscribedTable(client, silence, self._invalidate)
        _fork.track(self)
        self._start()

    def _start(self) -> None:
        self._table.start(whole=self._on_change is not None)

    @property
    def table(self) -> Table:
        """The namespace's engines. A boot that has left it is never a hit."""
        self._table.widen()
        return self._table

    def _after_fork(self) -> None:
        self._entries: dict[_Key, _Entry] = {}
        self._peers: OrderedDict[str, _Peer] = OrderedDict()  # least recently used first
        self._holds: Holds[tuple[str, str, str], Drop] = Holds(self._call_on_drop)
        self._callbacks = Callbacks()
        self._bytes = self._hits = self._misses = 0

    def __enter__(self) -> "PeerCache":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._table.close()
        with self._table.lock:
            for peer in list(self._peers.values()):
                self._remove(peer, "closed")()
        self._callbacks.close(self._client.timeout)

    def stats(self) -> CacheStats:
        with self._table.lock:
            return CacheStats(len(self._peers), len(self._entries), self._bytes, self._hits, self._misses)

    def lookup(
        self,
        name: str,
        *,
        dp: int | None = None,
        pp: int | None = None,
        tp: int | None = None,
        pcp: int | None = None,
        boot_id: str | None = None,
        version: str | None = None,
        wait: float = 0,
        lean: bool = False,
    ) -> Lookup:
        """Caches Client.lookup. The reply's engine is as it was when fetched; table has its present state."""
        key = (None, name, dp, pp, tp, pcp, boot_id, version, lean)
        hit: Lookup | None = self._hit(key)
        if hit is not None:
            return hit
        ask = functools.partial(self._client.lookup, name, dp=dp, pp=pp, tp=tp, pcp=pcp, lean=lean)
        return self._fetch(key, Query(ask=ask, peer=name, boot_id=boot_id, version=version, wait=wait))

    def handshake(
        self,
        *,
        producer: str | None = None,
        consumer: str | None = None,
        asker: str = "consumer",
        pp: int = 0,
        tp: int = 0,
        pcp: int = 0,
        peer_dp: int | None = None,
        peer_engine_id: str | None = None,
        boot_id: str | None = None,
        version: str | None = None,
        wait: float = 0,
        lean: bool = False,
        fetch: bool = True,
    ) -> Handshake:
        """Caches Client.handshake. With fetch false it never blocks, and a miss raises NotFound."""
        own, other = (producer, consumer) if asker == "producer" else (consumer, producer)
        key = (own, other, asker, pp, tp, pcp, peer_dp, peer_engine_id, boot_id, version, lean)
        hit: Handshake | None = self._hit(key)
        if hit is not None:
            return hit
        if not fetch:
            raise NotFound("the handshake is not in this cache")
        ask = functools.partial(
            self._client.handshake,
            producer=producer,
            consumer=consumer,
            asker=asker,
            pp=pp,
            tp=tp,
            pcp=pcp,
            peer_dp=peer_dp,
            peer_engine_id=peer_engine_id,
            lean=lean,
        )
        return self._fetch(key, Query(ask=ask, peer=other, asker=own, boot_id=boot_id, version=version, wait=wait))

    def acquire(self, reply: Lookup) -> Callable[[], None]:
        """Holds the peer of a reply from this cache, and returns the function that lets it go.

        A held peer is not evicted, and if it ends its drop waits. Raises Superseded, Down, VersionChanged or NotFound
        if the peer has left the cache since the reply: look it up again.
        """
        with self._table.lock:
            peer = self._peers.get(reply.engine.name)
            if peer is None or _id(peer.engine) != _id(reply.engine):
                raise self._gone_error(reply.engine)
            holds, let_go = self._holds, self._holds.hold(_id(peer.engine))

        def release() -> None:
            if holds is not self._holds:  # the hold is the parent process's
                return
            let_go()
            with self._table.lock:
                drops = self._trim()
            for drop in drops:
                drop()

        return release

    @contextlib.contextmanager
    def hold(self, reply: L) -> Iterator[L]:
        """Acquires for the length of a with block: `with cache.hold(cache.lookup(name)) as peer`."""
        release = self.acquire(reply)
        try:
            yield reply
        finally:
            release()

    def _gone_error(self, engine: Summary) -> RegistryError:
        now = self._table.get(engine.name)
        what = f"boot {engine.boot_id} of {engine.name}"
        if now is None:
            down = Down(f"{what} has ended")
            down.reason = self._table.end_reason(engine)
            return down
        if now.boot_id != engine.boot_id:
            superseded = Superseded(f"{what} was replaced by {now.boot_id}")
            superseded.current_boot_id = now.boot_id
            return superseded
        if now.version != engine.version:
            return VersionChanged(f"{what} has changed its workers; look it up again")
        return NotFound(f"{what} is not in this cache; look it up again, and raise the cache's size if this recurs")

    def _hit(self, key: _Key) -> Any:
        with self._table.lock:
            entry = self._entries.get(key)
            if entry is None:
                self._misses += 1
                return None
            self._hits += 1
            self._peers.move_to_end(entry.peer.engine.name)
            return entry.reply

    def _fetch(self, key: _Key, query: Query[L]) -> L:
        if self._closed:
            raise RuntimeError("the peer cache is closed")
        reply, drops = fetch(self._table, query, self._client.timeout, lambda reply: (reply, self._store(key, reply)))
        for drop in drops:
            drop()
        # A transfer engine may refuse the successor until its predecessor is dropped.
        if not self._callbacks.is_current_thread():
            self._holds.await_drops(lambda peer: peer[0] == reply.engine.name, self._client.timeout)
        return reply

    def _call_on_drop(self, drop: Drop) -> None:
        if self._on_drop is not None and not self._closed:
            self._on_drop(drop)

    # The methods below need the table's lock.

    def _store(self, key: _Key, reply: Lookup) -> _Drops:
        engine = reply.engine
        peer = self._peers.get(engine.name)
        if peer is None:
            peer = self._peers[engine.name] = _Peer(engine, self._table.follow(engine.name))
            # A peer that returns unchanged while still held must not be dropped under its new users.
            earlier = self._holds.restore(_id(engine))
            peer.workers = {worker.rank: worker for worker in earlier.workers} if earlier else {}
        self._forget(key)
        entry = self._entries[key] = _Entry(reply, peer, _size(reply), self._table.follow(*filter(None, key[:1])))
        peer.workers.update((worker.rank, worker) for worker in reply.workers)
        peer.replies[key] = None
        self._bytes += entry.size
        self._peers.move_to_end(engine.name)
        return self._trim()

    def _forget(self, key: _Key) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            del entry.peer.replies[key]
            self._bytes -= entry.size
            entry.unfollow_asker()

    def _remove(self, peer: _Peer, reason: str) -> Callable[[], None]:
        for key in list(peer.replies):
            self._forget(key)
        del self._peers[peer.engine.name]
        peer.unfollow()
        workers = tuple(worker for _, worker in sorted(peer.workers.items()))
        return self._holds.retire(_id(peer.engine), Drop(peer.engine, workers, reason))

    def _trim(self) -> _Drops:
        drops = []
        while len(self._entries) > self._max_entries or (self._bytes > self._max_bytes and len(self._entries) > 1):
            newest = next(reversed(self._peers.values()))
            idle = next((p for p in self._peers.values() if not self._holds.is_held(_id(p.engine))), newest)
            if idle is not newest:
                drops.append(self._remove(idle, "cache_full"))
            elif len(newest.replies) > 1:
                self._forget(next(iter(newest.replies)))
            else:
                break
        return drops

    def _invalidate(self, change: Change) -> None:
        engine = change.engine
        if (engine.state == "down" or change.previous is None) and self._table.is_followed(engine.name):
            # A handshake also depends on the asker's spec, which another boot of that name may change.
            for key in [key for key in self._entries if key[0] == engine.name]:
                self._forget(key)
        peer = self._peers.get(engine.name)
        if peer is not None and not can_look_up(engine, peer.engine):
            self._callbacks.submit(self._remove(peer, self._table.end_reason(peer.engine)))
        if self._on_change is not None:
            self._callbacks.submit(functools.partial(self._on_change, change))


class NeighbourCache(PeerCache):
    """A plug-in's cache. Its user starts the table, which follows some neighbours and never the whole namespace."""

    def _start(self) -> None:
        pass

    @property
    def table(self) -> SubscribedTable:
        return self._table

    def after_changes(self, function: Callable[[], object]) -> None:
        """Calls a function on the thread of on_change, after the changes so far."""
        self._callbacks.submit(function)


def _id(engine: Summary) -> tuple[str, str, str]:
    return engine.name, engine.boot_id, engine.version


def _size(reply: Lookup) -> int:
    """Estimates the memory of a reply. A Python integer in a tuple takes about 40 bytes."""
    return 2048 + sum(1024 + len(w.payload) + 40 * (len(w.kv_base_addrs) + len(w.block_lens)) for w in reply.workers)
