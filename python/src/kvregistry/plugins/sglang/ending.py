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


def drop_when_dead(gone: Gone, rank: tuple[str, int], detached: threading.Event, drop: Callable[[], bool]) -> None:
    """Returns at once. Once the rank's process is gone, a thread calls drop until that returns true."""

    def run() -> None:
        try:
            if _await_death(rank, gone.for_good, detached):
                while not drop() and not detached.wait(_FIRST_PAUSE):
                    pass
        except Exception:
            _log.exception("kvregistry could not drop peer %s", gone.key)

    threading.Thread(target=run, name="kvregistry-drop", daemon=True).start()


def _await_death(rank: tuple[str, int], ended_for_good: bool, detached: threading.Event) -> bool:
    deadline, pause, answered = time.monotonic() + _PATIENCE, _FIRST_PAUSE, False
    while time.monotonic() < deadline:
        try:
            socket.create_connection(rank, _PROBE_TIMEOUT).close()
            answered = True
        except ConnectionRefusedError:
            return True
        except OSError:
            if ended_for_good:  # After a mere expiry, silence may be a partition that heals.
                return True
        if detached.wait(pause):
            return False
        pause = min(2 * pause, _LONGEST_PAUSE)
    return not answered
