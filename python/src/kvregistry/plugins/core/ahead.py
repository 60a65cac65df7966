"""Runs a worker's background errands: lookups that a request has asked for, and handshakes ahead of any request."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Mapping

_log = logging.getLogger("kvregistry")

Job = Callable[[], object]

_MAX_QUEUED = 256
_MAX_RETRY_SECONDS = 60.0


class Ahead:
    """Keeps up to limit of the wanted jobs done, with at most concurrency threads at work.

    wanted() gives a job for each peer that should be connected, best first. A peer that it no longer lists frees its
    place. A job that raises also frees its place, and is tried again ever more rarely.
    """

    def __init__(self, wanted: Callable[[], Mapping[Hashable, Job]], limit: int, concurrency: int) -> None:
        self._wanted = wanted
        self._limit = limit
        self._concurrency = concurrency
        self._changed = threading.Condition()
        self._stale = self._reading = False
        self._closed = False
        self._jobs: Mapping[Hashable, Job] = {}
        self._started: set[Hashable] = set()
        self._retries: dict[Hashable, tuple[float, float]] = {}  # when, and the last pause
        self._queued: dict[Hashable, Job] = {}

    def start(self) -> None:
        for _ in range(self._concurrency):
            threading.Thread(target=self._work, name="kvregistry-connect", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def refresh(self) -> None:
        """Says that wanted() may have changed."""
        with self._changed:
            self._stale = self._limit > 0
            self._changed.notify_all()

    def submit(self, name: Hashable, job: Job) -> None:
        """Runs a job once, before the wanted ones and outside their limit. A full queue leaves it out."""
        with self._changed:
            if len(self._queued) < _MAX_QUEUED:
                self._queued.setdefault(name, job)
                self._changed.notify()

    def _work(self) -> None:
        while taken := self._take():
            name, job = taken
            try:
                job()
            except Exception as error:
                with self._changed:
                    self._started.discard(name)
                    pause = min(2 * self._retries.get(name, (0.0, 0.5))[1], _MAX_RETRY_SECONDS)
                    self._retries[name] = (time.monotonic() + pause, pause)
                _log.log(logging.WARNING if pause == 1 else logging.DEBUG, "kvregistry could not connect: %s", error)

    def _take(self) -> tuple[Hashable, Job] | None:
        with self._changed:
            while not self._closed:
                if self._queued:
                    name = next(iter(self._queued))
                    return name, self._queued.pop(name)
                if self._stale and not self._reading:
                    self._reread()
                    continue
                now, waits = time.monotonic(), []
                for name, job in self._jobs.items() if len(self._started) < self._limit else ():
                    if name in self._started:
                        continue
                    due = self._retries.get(name, (now,))[0]
                    if due <= now:
                        self._started.add(name)
                        return name, job
                    waits.append(due - now)
                self._changed.wait(min(waits, default=None))
        return None

    def _reread(self) -> None:
        # wanted() goes through the fleet, and the engine's loop must not wait for that in submit().
        self._stale, self._reading = False, True
        self._changed.release()
        try:
            jobs = self._wanted()
        except Exception:
            _log.exception("kvregistry could not list the peers to connect to")
            jobs = {}
        finally:
            self._changed.acquire()
        self._jobs, self._reading = jobs, False
        self._started &= jobs.keys()
        self._retries = {name: retry for name, retry in self._retries.items() if name in jobs}
        self._changed.notify_all()
