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

from ..core.peers import Gone, Peers

_log = logging.getLogger("kvregistry")

Address = tuple[str, int]

_PROBE_TIMEOUT = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# A shorter silence may be a partition that heals. This is SGLang's own limit for a request's transfer.
_FATAL_SILENCE = 300.0


class Prober:
    """Probes each rank of an ended boot, on a thread of its own, until the rank dies or the boot is live again."""

    def __init__(self, peers: Peers, detached: threading.Event) -> None:
        self._peers, self._detached = peers, detached
        self._latest: dict[Address, Gone] = {}

    def drop_when_dead(self, gone: Gone, rank: Address, drop: Callable[[], bool]) -> None:
        """Returns at once. Once the rank's process is gone, calls drop until that returns true."""
        self._latest[rank] = gone
        threading.Thread(target=self._run, args=(gone, rank, drop), name="kvregistry-drop", daemon=True).start()

    def _run(self, gone: Gone, rank: Address, drop: Callable[[], bool]) -> None:
        try:
            if self._await_death(gone, rank):
                while not drop() and not self._detached.wait(_FIRST_PAUSE):
                    pass
        except Exception:
            _log.exception("kvregistry could not drop peer %s", gone.key)
        if self._latest.get(rank) is gone:
            del self._latest[rank]

    def _await_death(self, gone: Gone, rank: Address) -> bool:
        pause = _FIRST_PAUSE
        deadline = time.monotonic() + (0 if gone.for_good else _FATAL_SILENCE)
        while self._latest.get(rank) is gone and not self._is_live(gone):
            try:
                socket.create_connection(rank, _PROBE_TIMEOUT).close()
                deadline = time.monotonic() + _FATAL_SILENCE
            except ConnectionRefusedError:
                return True
            except OSError:
                if time.monotonic() >= deadline:
                    return True
            if self._detached.wait(pause):
                break
            pause = min(2 * pause, _LONGEST_PAUSE)
        return False

    def _is_live(self, gone: Gone) -> bool:
        target = self._peers.watch.find(gone.key)
        return target is not None and target.engine.boot_id == gone.engine.boot_id
