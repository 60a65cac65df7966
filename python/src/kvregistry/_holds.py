"""Holds and drops peers, for the peer cache and the plug-ins alike."""

import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
D = TypeVar("D")

_log = logging.getLogger("kvregistry")


@dataclass(eq=False)
class _Holders(Generic[K]):
    """Those who took a key before it was retired."""

    key: K
    count: int = 0
    dropper: int = 0
    """The thread that is to call drop, once no holder is left."""


class Holds(Generic[K, D]):
    """Calls drop(notice) once for each retirement of a key, when those who held the key until then have let go.

    Later holds are a successor's, and do not put the drop off. drop and then on_dropped run with no lock held.
    """

    def __init__(self, drop: Callable[[D], object], on_dropped: Callable[[], object] = lambda: None) -> None:
        self._drop, self._on_dropped = drop, on_dropped
        self._changed = threading.Condition()
        self._current: dict[K, _Holders[K]] = {}
        self._retired: dict[_Holders[K], D] = {}  # until drop has returned

    def hold(self, key: K) -> Callable[[], None]:
        """Returns the function that lets go, and may call drop. Only its first call counts."""
        with self._changed:
            holders = self._current.setdefault(key, _Holders(key))
            holders.count += 1
        holding = [holders]

        def release() -> None:
            with self._changed:
                if not holding:
                    return
                holding.pop().count -= 1
                if holders.count:
                    return
                if holders not in self._retired:
                    del self._current[key]
                    return
                holders.dropper = threading.get_ident()
            self._call_drop(holders)

        return release

    def is_held(self, key: K) -> bool:
        return key in self._current

    def retire(self, key: K, notice: D) -> Callable[[], None]:
        """Returns a function to be called with no lock held. It calls drop, unless a holder will."""
        with self._changed:
            holders = self._current.pop(key, None) or _Holders(key, dropper=threading.get_ident())
            self._retired[holders] = notice
            return (lambda: None) if holders.count else (lambda: self._call_drop(holders))

    def restore(self, key: K) -> D | None:
        """Takes back a retirement that still waits for its holders, and returns its notice."""
        with self._changed:
            for holders in self._retired:
                if holders.key == key and holders.count and key not in self._current:
                    self._current[key] = holders
                    return self._retired.pop(holders)
        return None

    def undropped(self) -> set[K]:
        """Returns the retired keys whose drop has not returned."""
        with self._changed:
            return {holders.key for holders in self._retired}

    def await_drops(self, fits: Callable[[K], bool], timeout: float) -> None:
        """Waits for the drops that are due on other threads."""
        not_due = (0, threading.get_ident())
        with self._changed:
            self._changed.wait_for(lambda: all(h.dropper in not_due or not fits(h.key) for h in self._retired), timeout)

    def _call_drop(self, holders: _Holders[K]) -> None:
        try:
            self._drop(self._retired[holders])
        except Exception:
            _log.exception("kvregistry could not drop peer %s", holders.key)
        with self._changed:
            del self._retired[holders]
            self._changed.notify_all()
        self._on_dropped()
