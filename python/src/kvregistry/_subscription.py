"""Which engines a peer cache's watch follows. It mirrors Go's client/subscription.go, and takes no lock.

The server adds the engines of a lookup that names the watch. Where it cannot, as when the lookup went to another
replica, the cache opens a new watch, whose snapshot tells all that happened meanwhile.
"""

import threading
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass

_MAX_NAMES = 4096
_REOPEN_SECONDS = 0.05  # lets the lookups of one burst share a new watch
_SPARE_NAMES = 64  # unused engines that a subscription may keep before the watch is reopened


@dataclass(frozen=True)
class Neighbours:
    """Engines to follow before any is looked up: the caller's own, and up to max_peers of a role."""

    self_name: str
    role: str
    max_peers: int


class Subscription:
    """The engines that one connection follows. With names None, it follows the whole namespace."""

    def __init__(self, names: Iterable[str] | None, reopen: Callable[[], object]) -> None:
        self.id = str(uuid.uuid4())
        self.names = None if names is None else set(names)
        if self.names is not None and len(self.names) > _MAX_NAMES:
            self.names = None
        self._reopen = reopen
        # Until its snapshot, a watch can still move to another replica, which would not know what was added.
        self._open = self._outdated = False

    def watch_id(self) -> str:
        """Returns what a lookup may name as its watch."""
        return self.id if self._open and self.names is not None else ""

    def covers(self, name: str) -> bool:
        return self.names is None or (name in self.names and not self._outdated)

    def opened(self) -> None:
        """Notes that the watch has given an event."""
        if not self._open and self._outdated:
            self._reopen_soon()
        self._open = True

    def add(self, names: Iterable[str], watched_by: str, needed: int) -> None:
        """Makes sure that engines are followed. watched_by is the watch that the server added them to, if any."""
        if self.names is None or self._outdated:
            return
        new = set(names) - self.names
        self.names |= new
        self._outdated = (bool(new) and watched_by != self.id) or len(self.names) > 2 * needed + _SPARE_NAMES
        if self._outdated and self._open:
            self._reopen_soon()

    def _reopen_soon(self) -> None:
        timer = threading.Timer(_REOPEN_SECONDS, self._reopen)
        timer.daemon = True
        timer.start()
