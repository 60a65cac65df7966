"""A table of the engines that its users follow. It mirrors Go's client/subscription.go."""

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ._fleet import Change
from ._stream import Watch
from .client import Client
from .engine import Summary
from .errors import RegistryError, Unavailable
from .replies import Event
from .table import Table

_MAX_NAMES = 4096
_SPARE_NAMES = 64  # unused engines that a connection may follow before it is reopened without them
_WIDEN_SECONDS = 2.0
_FIRST_REFILL_SECONDS, _LAST_REFILL_SECONDS = 0.25, 60.0


@dataclass(frozen=True)
class Neighbours:
    """Engines to follow before anyone names them: the caller's own, and up to max_peers of a role."""

    self_name: str
    role: str
    max_peers: int


@dataclass(eq=False)
class _Connection:
    """The subscription of one watch."""

    names: dict[str, bool] | None
    """None for the whole namespace. A name is true if the server has promised an event for it."""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    is_open: bool = False
    """False until the snapshot, since the watch can still move to another replica."""
    extending: bool = False


class SubscribedTable(Table):
    """Watches nothing until start(). With neighbours, it keeps every engine for as long as that engine lives.

    on_apply gets each change under the lock, as the table takes it, and must not block.
    """

    def __init__(self, client: Client, silence: float, on_apply: Callable[[Change], object]) -> None:
        self._silence, self._on_apply = silence, on_apply
        self._started = self._whole = False
        self._neighbours: Neighbours | None = None
        self._wanted: Counter[str] = Counter()
        self._connection = _Connection({})
        self.has_all_neighbours = False
        """False while the namespace may have neighbours that the watch leaves out."""
        self._refill: threading.Timer | None = None
        self._refill_pause = _FIRST_REFILL_SECONDS
        super().__init__(client, silence=silence)

    @property
    def lock(self) -> threading.Condition:
        """Keeps the table from changing. A forked child has a new one."""
        return self._changed

    def start(self, neighbours: Neighbours | None = None, whole: bool = False) -> None:
        self._neighbours, self._whole, self._started = neighbours, whole, True
        self._ensure_watching()

    def widen(self) -> None:
        """Follows the whole namespace from now on, and gives its snapshot a moment to come."""
        if self._whole:
            return
        with self._changed:
            if not self._whole:
                self._whole, was_synced, self._synced = True, self._synced, False
                self._reopen()
                if was_synced and self._thread is not None:
                    self._changed.wait_for(lambda: self._synced or self._error or self._stop.is_set(), _WIDEN_SECONDS)

    def follow(self, *names: str) -> Callable[[], None]:
        """Follows the names at least until the one call of the returned function. It does not wait."""
        self._ensure_watching()
        with self._changed:
            self._wanted.update(names)
            if any(map(self.lacks, names)):
                self._extend()
            wanted = self._wanted

        def unfollow() -> None:
            with self._changed:
                wanted.subtract(names)
                for name in names:
                    if not wanted[name]:
                        del wanted[name]

        return unfollow

    def is_followed(self, name: str) -> bool:
        return name in self._wanted

    def await_shown(self, names: Iterable[str]) -> None:
        """Waits until the table has heard what the server knows of some followed engines, or the watch is broken."""

        def shows(name: str) -> bool:
            promised = (self._connection.names or {}).get(name)
            return not self.lacks(name) and not (promised and self.known(name) is None)

        self.await_(lambda: self._error or (self._connection.is_open and all(map(shows, names))), self._client.timeout)

    def await_(self, condition: Callable[[], object], timeout: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._stop.is_set() or condition(), timeout):
                why = f"broken ({self._error})" if self._error else "behind, or else the replica that answered is,"
                raise Unavailable(f"the watch is still {why} after {timeout:g} s")
            if self._stop.is_set():
                raise Unavailable("the watch is closed")

    def known(self, name: str) -> Summary | None:
        """Returns a name's latest boot, live or ended."""
        return self._fleet.known(name)

    def end_reason(self, engine: Summary) -> str:
        """Says why the table no longer shows a boot at its version."""
        shown = self._fleet.engines.get(engine.name)
        if shown is not None and shown.boot_id == engine.boot_id:
            return "version_changed"
        return self._fleet.reasons.get((engine.name, engine.boot_id), "superseded" if shown else "expired")

    def lacks(self, name: str) -> bool:
        """Reports whether the latest connection would miss a change of the engine."""
        names = self._connection.names
        return names is not None and name not in names and not (self._neighbours and name in self._fleet.engines)

    def _ensure_watching(self) -> None:
        if self._started:
            super()._ensure_watching()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._wanted, self._connection = Counter(), _Connection({})

    def _open(self) -> Watch:
        neighbours, names = self._neighbours, set(self._wanted)
        if neighbours:
            names |= {neighbours.self_name, *self._fleet.engines}
        self._changed.notify_all()
        if self._whole or len(names) > _MAX_NAMES:
            self._connection = _Connection(None)
            return super()._open()
        self._connection = _Connection(dict.fromkeys(names, False))
        body: dict[str, Any] = {"id": self._connection.id, "engines": sorted(names)}
        if neighbours is None:
            return self._client._watch({}, body, True, self._silence)
        body |= {"others": neighbours.max_peers, "near": neighbours.self_name}
        return self._client._watch({"role": neighbours.role}, body, False, self._silence)

    def _replace(self, connection: _Connection) -> None:
        with self._changed:
            if connection is self._connection:
                connection.extending = True
                self._reopen()

    def _extend(self) -> None:
        """Brings an open connection in line with what is wanted. It needs the lock."""
        connection = self._connection
        if not connection.is_open or connection.names is None or connection.extending:
            return
        missing = sorted(filter(self.lacks, self._wanted))
        needed = len(self._wanted) + (len(self._fleet.engines) if self._neighbours else 0)
        if len(connection.names) > 2 * needed + _SPARE_NAMES:
            self._replace(connection)
        elif missing:
            args = connection, self._watch, missing
            threading.Thread(target=self._add, args=args, name="kvregistry-subscribe", daemon=True).start()
            connection.extending = True

    def _add(self, connection: _Connection, watch: Watch, names: list[str]) -> None:
        try:
            known = self._client._subscribe(watch, connection.id, names)
        except RegistryError:  # as when a load balancer takes the request to another replica
            self._replace(connection)
            return
        with self._changed:
            assert connection.names is not None
            connection.names |= {name: name in known for name in names}
            connection.extending = False
            self._extend()
            self._changed.notify_all()

    def _apply(self, event: Event) -> list[Change]:
        changes = super()._apply(event)
        for change in changes:
            self._on_apply(change)
        if not self._connection.is_open or (event.kind == "down" and event.engines[0].name in self._wanted):
            self._connection.is_open = True
            self._extend()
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
            self._refill = threading.Timer(self._refill_pause, self._replace, [self._connection])
            self._refill.daemon = True
            self._refill.start()
        elif is_snapshot:
            self._refill_pause = min(2 * self._refill_pause, _LAST_REFILL_SECONDS)
