"""Tells when the process of an ended boot is gone.

A boot can end while its process serves on, as after an eviction or when it is cut off from the registry. SGLang's ranks
introduce themselves to each other only once, so dropping a live one would fail its requests. Each rank listens on a
port that it picks at its start, and that port is the evidence.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable

from ..peers import Gone

_log = logging.getLogger("kvregistry")

_PROBE_TIMEOUT = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# SGLang's own limit for a request's transfer.
_PATIENCE = 300.0


def follow(gone: Gone, rank: tuple[str, int], detached: threading.Event, drop: Callable[[bool], bool]) -> None:
    """Calls drop(dead) on a new thread until it returns true, or the rank has outlived the wait."""
    threading.Thread(target=_follow, args=(gone, rank, detached, drop), name="kvregistry-drop", daemon=True).start()


def _follow(gone: Gone, rank: tuple[str, int], detached: threading.Event, drop: Callable[[bool], bool]) -> None:
    deadline, pause, dead, answered = time.monotonic() + _PATIENCE, _FIRST_PAUSE, False, False
    while True:
        late = time.monotonic() > deadline
        try:
            if not dead:
                socket.create_connection(rank, _PROBE_TIMEOUT).close()
                answered = True
        except ConnectionRefusedError:
            dead = True
        except OSError:  # After a mere expiry, silence may be a partition that heals.
            dead = gone.for_good or (late and not answered)
        try:
            if drop(dead) or (late and not dead):
                return
        except Exception:
            _log.exception("kvregistry could not drop peer %s", gone.key)
            return
        if detached.wait(pause):
            return
        pause = min(2 * pause, _LONGEST_PAUSE)
