"""The watch of a peer cache."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._fleet import Change, Fleet
from ._stream import Watch
from ._subscription import Neighbours, Subscription
from .client import Client
from .replies import Event
from .table import Table

_WIDEN_SECONDS = 2.0
_FIRST_REFILL_SECONDS, _LAST_REFILL_SECONDS = 0.25, 60.0


@dataclass(frozen=True)
class CacheHooks:
    """What a table asks of its cache. The table holds the lock for names, size and invalidate."""

    lock: Callable[[], threading.Lock]
    """A forked child has a new lock."""
    names: Callable[[], set[str]]
    size: Callable[[], int]
    invalidate: Callable[[Event, list[Change]], Callable[[], None]]
    """Returns the function that calls on_drop, which must run without the lock."""
    confirm: Callable[[Event | None], None]


class CacheTable(Table):
    """A table of the engines that its cache needs, until widen(). The cache's lock guards subscription.

    It changes under that lock too, so that a boot that has left the table is never a hit.
    """

    def __init__(
        self,
        client: Client,
        silence: float,
        cache: CacheHooks,
        on_change: Callable[[Change], object] | None,
        neighbours: Neighbours | None,
    ) -> None:
        self._cache, self._silence, self._neighbours = cache, silence, neighbours
        self._whole = on_change is not None and neighbours is None
        self._requested: set[str] = set()  # by follow(), and not yet in a snapshot
        self._run_drops: Callable[[], None] | None = None
        self.subscription = Subscription((), lambda: None)
        self.has_all_neighbours = False
        """False while the namespace may have neighbours that the watch leaves out."""
        self._refill: threading.Timer | None = None
        self._refill_pause = _FIRST_REFILL_SECONDS
        super().__init__(client, on_change=on_change, silence=silence)

    @property
    def fleet(self) -> Fleet:
        """What the watch has reported. It changes under the cache's lock."""
        return self._fleet

    def start(self) -> None:
        """Starts a forked child's own watch."""
        self._ensure_watching()

    def knows_absent(self, name: str) -> bool:
        """Reports whether the watch is a better witness than a stale replica for an engine that the table lacks."""
        return (self._fleet.settled and self._error is None) or (self._synced and self.subscription.covers(name))

    def widen(self) -> None:
        """Follows the whole namespace from now on, and gives its snapshot a moment to come."""
        if self._whole:
            return
        with self._changed:
            if not self._whole:
                self._whole, was_synced, self._synced = True, self._synced, False
                self._reopen()
                if was_synced and self._thread not in (None, threading.current_thread()):
                    self._changed.wait_for(lambda: self._synced or self._error or self._stop.is_set(), _WIDEN_SECONDS)

    def follow(self, name: str) -> None:
        """Follows an engine that has not been looked up, for as long as it lives."""
        with self._cache.lock():
            if name not in self._fleet.engines:
                self._requested.add(name)
                self.subscription.add([name], "", self.needed())

    def needed(self) -> int:
        """Returns about how many engines the next connection would name."""
        return self._cache.size() + (len(self._fleet.engines) if self._neighbours else 0)

    def _open(self) -> Watch:
        neighbours = self._neighbours
        with self._cache.lock():
            names = self._cache.names() | self._requested
            if neighbours:
                names |= {neighbours.self_name, *self._fleet.engines}
            subscription = Subscription(None if self._whole else names, lambda: self._reopen_from(subscription))
            self.subscription = subscription
        if subscription.names is None:
            return super()._open()
        body: dict[str, Any] = {"id": subscription.id, "engines": sorted(names)}
        if neighbours is None:
            return self._client._watch({}, body, True, self._silence)
        body |= {"others": neighbours.max_peers, "near": neighbours.self_name}
        return self._client._watch({"role": neighbours.role}, body, False, self._silence)

    def _reopen_from(self, subscription: Subscription) -> None:
        with self._changed:
            if subscription is self.subscription:
                self._reopen()

    def _apply(self, event: Event) -> list[Change]:
        with self._cache.lock():
            if event.kind == "snapshot":
                self._requested = {name for name in self._requested if not self.subscription.covers(name)}
            self.subscription.opened()
            changes = super()._apply(event)
            self._run_drops = self._cache.invalidate(event, changes)
            if self._neighbours is not None:
                self._count_neighbours(self._neighbours.max_peers, event.kind == "snapshot")
        return changes

    def _count_neighbours(self, max_peers: int, is_snapshot: bool) -> None:
        """A watch that was full may have left engines out. Once it has room, only a new snapshot shows them."""
        has_room = len(self._fleet.engines) < max_peers
        self.has_all_neighbours = has_room and (is_snapshot or self.has_all_neighbours)
        if self._refill is not None and (is_snapshot or not has_room):
            self._refill.cancel()
            self._refill = None
        if self.has_all_neighbours:
            self._refill_pause = _FIRST_REFILL_SECONDS
        elif has_room and self._refill is None:
            # In a large fleet each snapshot is full again, so they become rare.
            self._refill = threading.Timer(self._refill_pause, self._reopen_from, [self.subscription])
            self._refill.daemon = True
            self._refill.start()
        elif is_snapshot:
            self._refill_pause = min(2 * self._refill_pause, _LAST_REFILL_SECONDS)

    def _after_event(self, event: Event | None, changes: list[Change]) -> None:
        run_drops, self._run_drops = self._run_drops, None
        if run_drops:
            run_drops()
        super()._after_event(event, changes)
        self._cache.confirm(event)
