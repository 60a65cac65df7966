"""Peers' addresses, cached until the watch reports that they changed."""

import contextlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from . import _fork
from ._cache_table import CacheHooks, CacheTable
from ._fleet import Change, end_of, ended_for_good, may_be_data_loss
from ._subscription import Neighbours
from .client import Client
from .engine import Rank, Summary, Worker
from .errors import Down, Invalid, NotFound, RegistryError, Superseded, Unavailable, VersionChanged
from .replies import Event, Handshake, Lookup
from .table import Table

L = TypeVar("L", bound=Lookup)

_log = logging.getLogger("kvregistry")

_FETCH_ATTEMPTS = 5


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
    replies: dict[tuple[Any, ...], int] = field(default_factory=dict)  # their sizes, oldest first
    workers: dict[Rank, Worker] = field(default_factory=dict)
    holders: int = 0
    reason: str = ""
    drop_thread: int = 0  # the thread that calls on_drop
    drop_done: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _Fetch:
    """The names that changed while a request was in flight."""

    names: set[str] = field(default_factory=set)
    ended: set[str] = field(default_factory=set)
    everything: bool = False

    def changed(self, name: str) -> bool:
        return self.everything or name in self.names


class PeerCache:
    """An LRU of lookups and handshakes that a watch invalidates. A hit touches no network.

    on_drop is called once for each peer that leaves the cache, after its last holder has let go. It runs on the
    watch's thread or on the caller's, with no lock held, and the lookup that fetches a successor waits for it.
    close() does not call it. A forked child starts empty.

    The watch follows only the engines that the cache has replies from or for. Reading table, or giving on_change,
    which is the table's, makes it follow the whole namespace.
    """

    _neighbours: Neighbours | None = None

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
        self._on_drop = on_drop
        self._closed = False
        self._after_fork()
        hooks = CacheHooks(
            lambda: self._lock, self._names, lambda: len(self._peers), self._invalidate, self._confirm_all
        )
        with self._lock:  # keeps the watch's thread out until the table is set
            self._table = CacheTable(client, silence, hooks, on_change, self._neighbours)
        _fork.track(self)

    @property
    def table(self) -> Table:
        """The namespace's engines. A boot that has left it is never a hit."""
        self._table.widen()
        return self._table

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._replies: dict[tuple[Any, ...], tuple[Any, _Peer]] = {}
        self._peers: OrderedDict[str, _Peer] = OrderedDict()  # least recently used first
        self._unconfirmed: set[_Peer] = set()  # fetched before the watch reported them
        self._removed_but_held: set[_Peer] = set()  # dropped, but still held
        self._dropping: set[_Peer] = set()  # dropped, and on_drop has not returned
        self._fetches: set[_Fetch] = set()
        self._bytes = self._hits = self._misses = 0

    def __enter__(self) -> "PeerCache":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for peer in list(self._peers.values()):
                self._remove(peer, "closed")
            self._dropping.clear()
        self._table.close()

    def stats(self) -> CacheStats:
        with self._lock:
            return CacheStats(len(self._peers), len(self._replies), self._bytes, self._hits, self._misses)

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
        return self._hit(key) or self._fetch(
            key,
            wait,
            lambda left, watch: self._client.lookup(
                name, dp=dp, pp=pp, tp=tp, pcp=pcp, boot_id=boot_id, version=version, wait=left, lean=lean, _watch=watch
            ),
        )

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
        if hit is None and not fetch:
            raise NotFound("the handshake is not in this cache")
        return hit or self._fetch(
            key,
            wait,
            lambda left, watch: self._client.handshake(
                producer=producer,
                consumer=consumer,
                asker=asker,
                pp=pp,
                tp=tp,
                pcp=pcp,
                peer_dp=peer_dp,
                peer_engine_id=peer_engine_id,
                boot_id=boot_id,
                version=version,
                wait=left,
                lean=lean,
                _watch=watch,
            ),
        )

    def acquire(self, reply: Lookup) -> Callable[[], None]:
        """Holds the peer of a reply from this cache, and returns the function that lets it go.

        A held peer is not evicted, and if it ends its drop waits. Raises Superseded, Down, VersionChanged or NotFound
        if the peer has left the cache since the reply: look it up again.
        """
        with self._lock:
            peer = self._peers.get(reply.engine.name)
            if peer is None or not _same(peer.engine, reply.engine):
                raise self._gone_error(reply.engine)
            peer.holders += 1
            lock, holding = self._lock, [peer]

        def release() -> None:
            if lock is not self._lock:  # the hold is the parent process's
                return
            with lock:
                if not holding:
                    return
                holding.pop().holders -= 1
                drops = self._trim()
                if not peer.holders and peer in self._removed_but_held:
                    self._removed_but_held.remove(peer)
                    drops += self._begin_drop(peer)
            self._call_on_drop(drops)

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
        cached = self._peers.get(engine.name)
        now = cached.engine if cached else self._watched(engine.name)
        what = f"boot {engine.boot_id} of {engine.name}"
        if now is None:
            down = Down(f"{what} has ended")
            down.reason = self._table.fleet.reasons.get((engine.name, engine.boot_id), "expired")
            return down
        if now.boot_id != engine.boot_id:
            superseded = Superseded(f"{what} was replaced by {now.boot_id}")
            superseded.current_boot_id = now.boot_id
            return superseded
        if now.version != engine.version:
            return VersionChanged(f"{what} has changed its workers; look it up again")
        return NotFound(f"{what} is not in this cache; look it up again, and raise the cache's size if this recurs")

    def _hit(self, key: tuple[Any, ...]) -> Any:
        with self._lock:
            found = self._replies.get(key)
            if found is None:
                self._misses += 1
                return None
            self._hits += 1
            self._peers.move_to_end(found[1].engine.name)
            return found[0]

    def _fetch(self, key: tuple[Any, ...], wait: float, ask: Callable[[float, str], L]) -> L:
        if self._closed:
            raise RuntimeError("the peer cache is closed")
        self._table.start()
        deadline = time.monotonic() + wait
        for _ in range(_FETCH_ATTEMPTS):
            fetch = _Fetch()
            with self._lock:
                self._fetches.add(fetch)
                watch = self._table.subscription.watch_id()
            try:
                reply = ask(wait, watch)
                with self._lock:
                    drops = self._store(key, reply, fetch)
                    if drops is not None:
                        names = [reply.engine.name, key[0] or reply.engine.name]
                        self._table.subscription.add(names, watch if reply._watched else "", self._table.needed())
            finally:
                with self._lock:
                    self._fetches.discard(fetch)
            if drops is not None:
                self._call_on_drop(drops)
                self._await_drops(reply.engine.name)
                return reply
            wait = max(0.0, deadline - time.monotonic())
        raise VersionChanged(f"{reply.engine.name} changed during each of {_FETCH_ATTEMPTS} lookups")

    def _store(self, key: tuple[Any, ...], reply: Lookup, fetch: _Fetch) -> list[_Peer] | None:
        """Caches a reply and returns the peers that need on_drop; or returns None if it must be asked for again."""
        if self._closed:
            return []
        engine = reply.engine
        peer, watched = self._peers.get(engine.name), self._watched(engine.name)
        known = peer.engine if peer else watched
        if key[0] in fetch.ended and key[0] != engine.name:
            return None
        if known is None or not _same(known, engine):
            # Versions have no order, so only a request sent after the last change is sure to be newer.
            if fetch.changed(engine.name):
                return None
            latest = known or self._table.fleet.known(engine.name)
            # A stale replica may be behind the watch's, which either lacks this engine or has not been asked about it.
            doubtful = self._table.knows_absent(engine.name)
            newer = engine.generation > latest.generation if latest else not doubtful
            if (reply.stale and not newer) or (not reply.settled and latest and may_be_data_loss(latest, engine)):
                raise Unavailable(f"the replica that answered is behind on {engine.name}")

        drops = []
        if peer is not None and not _same(peer.engine, engine):
            drops = self._remove(peer, _drop_reason(peer.engine, engine))
            peer = None
        if peer is None:
            # A peer that returns unchanged while still held must not be dropped under its new users.
            peer = next((p for p in self._removed_but_held if _same(p.engine, engine)), None) or _Peer(engine)
            self._removed_but_held.discard(peer)
            self._peers[engine.name] = peer
            if watched is None or not _same(watched, engine):
                self._unconfirmed.add(peer)
            for other in self._fetches:
                other.names.add(engine.name)
        self._forget(key)
        peer.workers.update((worker.rank, worker) for worker in reply.workers)
        peer.replies[key] = _size(reply)
        self._bytes += peer.replies[key]
        self._replies[key] = (reply, peer)
        self._peers.move_to_end(engine.name)
        return drops + self._trim()

    def _forget(self, key: tuple[Any, ...]) -> None:
        found = self._replies.pop(key, None)
        if found:
            self._bytes -= found[1].replies.pop(key)

    def _remove(self, peer: _Peer, reason: str) -> list[_Peer]:
        """Takes a peer out, and returns it if on_drop can be called now."""
        for key in list(peer.replies):
            self._forget(key)
        del self._peers[peer.engine.name]
        self._unconfirmed.discard(peer)
        peer.reason = reason
        if peer.holders:
            self._removed_but_held.add(peer)
            return []
        return self._begin_drop(peer)

    def _begin_drop(self, peer: _Peer) -> list[_Peer]:
        peer.drop_thread = threading.get_ident()
        self._dropping.add(peer)
        return [peer]

    def _trim(self) -> list[_Peer]:
        drops = []
        while len(self._replies) > self._max_entries or (self._bytes > self._max_bytes and len(self._replies) > 1):
            newest = next(reversed(self._peers.values()))
            idle = next((p for p in self._peers.values() if not p.holders and p is not newest), None)
            if idle is not None:
                drops += self._remove(idle, "cache_full")
            elif len(newest.replies) > 1:
                self._forget(next(iter(newest.replies)))
            else:
                break
        return drops

    def _call_on_drop(self, drops: list[_Peer]) -> None:
        for peer in drops:
            if self._on_drop is not None and not self._closed:
                try:
                    self._on_drop(Drop(peer.engine, tuple(w for _, w in sorted(peer.workers.items())), peer.reason))
                except Exception:
                    _log.exception("on_drop failed for %s", peer.engine.name)
            with self._lock:
                self._dropping.discard(peer)
            peer.drop_done.set()

    def _await_drops(self, name: str) -> None:
        """Lets a predecessor's on_drop finish first: a transfer engine may refuse the successor until then."""
        with self._lock:
            pending = [p for p in self._dropping if p.engine.name == name and p.drop_thread != threading.get_ident()]
        for peer in pending:
            peer.drop_done.wait(self._client.timeout)

    def _names(self) -> set[str]:
        """Returns the peers, and the engines for which a handshake is cached."""
        return {*self._peers, *(key[0] for key in self._replies if key[0])}

    def _watched(self, name: str) -> Summary | None:
        return self._table.fleet.engines.get(name)

    def _invalidate(self, event: Event, changes: list[Change]) -> Callable[[], None]:
        names = {engine.name for engine in event.engines} | {change.engine.name for change in changes}
        subscribed = self._table.subscription.names
        for fetch in self._fetches:
            fetch.names |= names
            fetch.ended |= {change.engine.name for change in changes if change.engine.state == "down"}
            if event.kind == "snapshot":
                fetch.names |= subscribed or set()
                fetch.everything |= subscribed is None
        drops = [peer for change in changes for peer in self._apply(change.engine)]
        for peer in list(self._unconfirmed):
            watched = self._watched(peer.engine.name)
            if watched and _same(watched, peer.engine):
                self._unconfirmed.remove(peer)
        return lambda: self._call_on_drop(drops)

    def _apply(self, engine: Summary) -> list[_Peer]:
        if engine.state == "down":
            # A handshake also depends on the asker's spec, which the next boot of that name may change.
            for key in [key for key in self._replies if key[0] == engine.name]:
                self._forget(key)
        peer = self._peers.get(engine.name)
        if peer is None:
            return []
        if peer in self._unconfirmed:
            # The event may be older than the fetch. Only a later boot, or a final end, is sure to be newer.
            ended = engine.boot_id == peer.engine.boot_id and ended_for_good(engine)
            if not ended and engine.generation <= peer.engine.generation:
                return []
        reason = _drop_reason(peer.engine, engine)
        return self._remove(peer, reason) if reason else []

    def _confirm_all(self, event: Event | None) -> None:
        only = event.engines[0].name if event and event.kind in ("engine", "down") else None
        with self._lock:
            unsure = [peer for peer in self._unconfirmed if only in (None, peer.engine.name)]
        for peer in unsure:
            if not self._confirm(peer):
                break

    def _confirm(self, peer: _Peer) -> bool:
        """Asks about a peer that the watch disagrees on, and returns whether the registry answered."""
        reported: Summary | None
        try:
            reply = self._client._engine_with_freshness(peer.engine.name)
            reported, settled = reply.engine, reply.settled
            if reply.stale:
                return False
        except NotFound as error:
            reported, settled = None, error.settled
        except RegistryError:
            return False
        reason = _drop_reason(peer.engine, reported) if settled or not may_be_data_loss(peer.engine, reported) else ""
        with self._lock:
            drops = self._remove(peer, reason) if reason and peer in self._unconfirmed else []
        self._call_on_drop(drops)
        return True


class NeighbourCache(PeerCache):
    """A plug-in's cache. Its watch also follows some neighbours, and never the whole namespace."""

    def __init__(
        self,
        client: Client,
        neighbours: Neighbours,
        on_drop: Callable[[Drop], object],
        on_change: Callable[[Change], object],
    ) -> None:
        self._neighbours = neighbours
        super().__init__(client, on_drop=on_drop, on_change=on_change)

    @property
    def table(self) -> CacheTable:
        return self._table


def _same(a: Summary, b: Summary) -> bool:
    return a.boot_id == b.boot_id and a.version == b.version


def _drop_reason(held: Summary, reported: Summary | None) -> str:
    """Returns why to drop a peer, given what the registry reports for its name, or "" to keep it."""
    down = end_of(held, reported)
    if down:
        return down.reason or "expired"
    return "" if reported is not None and reported.version == held.version else "version_changed"


def _size(reply: Lookup) -> int:
    """Estimates the memory of a reply. A Python integer in a tuple takes about 40 bytes."""
    return 2048 + sum(1024 + len(w.payload) + 40 * (len(w.kv_base_addrs) + len(w.block_lens)) for w in reply.workers)
