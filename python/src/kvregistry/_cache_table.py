"""The watch of a peer cache."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._choice import Choice, Neighbours
from ._fleet import Change
from ._stream import Watch
from .client import Client
from .replies import Event
from .table import Table

if TYPE_CHECKING:
    from .peers import PeerCache, _Peer

_WIDEN_SECONDS = 2.0
_FIRST_REFILL_SECONDS, _LAST_REFILL_SECONDS = 0.25, 60.0


class CacheTable(Table):
    """A table of the engines that its cache needs, until widen(). The cache's lock guards choice.

    It changes under that lock too, so that a boot that has left the table is never a hit.
    """

    def __init__(
        self,
        client: Client,
        silence: float,
        cache: "PeerCache",
        on_change: Callable[[Change], object] | None,
        neighbours: Neighbours | None,
    ) -> None:
        self._cache, self._silence, self._neighbours = cache, silence, neighbours
        self._whole = on_change is not None and neighbours is None
        self._requested: set[str] = set()  # by follow(), and not yet in a snapshot
        self._drops: list[_Peer] = []
        self.choice = Choice((), lambda: None)
        self.has_all_neighbours = False
        """False while the namespace may have neighbours that the watch leaves out."""
        self._refill: threading.Timer | None = None
        self._refill_pause = _FIRST_REFILL_SECONDS
        super().__init__(client, on_change=on_change, silence=silence)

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
        with self._cache._lock:
            if name not in self._fleet.engines:
                self._requested.add(name)
                self.choice.add([name], "", self.needed())

    def needed(self) -> int:
        """Returns about how many engines the next connection would name."""
        return len(self._cache._peers) + (len(self._fleet.engines) if self._neighbours else 0)

    def _open(self) -> Watch:
        near = self._neighbours
        with self._cache._lock:
            names = self._cache._names() | self._requested | ({near.near, *self._fleet.engines} if near else set())
            choice = self.choice = Choice(None if self._whole else names, lambda: self._reopen_from(choice))
        if choice.names is None:
            return super()._open()
        body: dict[str, Any] = {"id": choice.id, "engines": sorted(names)}
        if near is None:
            return self._client._watch({}, body, True, self._silence)
        return self._client._watch(
            {"role": near.role}, body | {"others": near.count, "near": near.near}, False, self._silence
        )

    def _reopen_from(self, choice: Choice) -> None:
        with self._changed:
            if choice is self.choice:
                self._reopen()

    def _apply(self, event: Event) -> list[Change]:
        with self._cache._lock:
            if event.kind == "snapshot":
                self._requested = {name for name in self._requested if not self.choice.covers(name)}
            self.choice.opened()
            changes = super()._apply(event)
            self._drops = self._cache._invalidate(event, changes)
            if self._neighbours is not None:
                self._count_neighbours(self._neighbours.count, event.kind == "snapshot")
        return changes

    def _count_neighbours(self, most: int, is_snapshot: bool) -> None:
        """A watch that was full may have left engines out. Once it has room, only a new snapshot shows them."""
        has_room = len(self._fleet.engines) < most
        self.has_all_neighbours = has_room and (is_snapshot or self.has_all_neighbours)
        if self._refill is not None and (is_snapshot or not has_room):
            self._refill.cancel()
            self._refill = None
        if self.has_all_neighbours:
            self._refill_pause = _FIRST_REFILL_SECONDS
        elif has_room and self._refill is None:
            # In a large fleet each snapshot is full again, so they become rare.
            self._refill = threading.Timer(self._refill_pause, self._reopen_from, [self.choice])
            self._refill.daemon = True
            self._refill.start()
        elif is_snapshot:
            self._refill_pause = min(2 * self._refill_pause, _LAST_REFILL_SECONDS)

    def _after_event(self, event: Event | None, changes: list[Change]) -> None:
        drops, self._drops = self._drops, []
        self._cache._call_on_drop(drops)
        super()._after_event(event, changes)
        self._cache._confirm_all(event)
