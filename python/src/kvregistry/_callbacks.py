"""A thread for a user's callbacks, so that one may wait for the watch that caused it."""

import logging
import queue
import threading
from collections.abc import Callable

_log = logging.getLogger("kvregistry")


class Callbacks:
    """Runs functions one at a time, in order. The thread starts with the first."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="kvregistry-callbacks", daemon=True)
        self._starting = threading.Lock()
        self._closed = False

    def submit(self, function: Callable[[], object]) -> None:
        with self._starting:
            if self._closed:
                return
            if self._thread.ident is None:
                self._thread.start()
        self._queue.put(function)

    def is_current_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self, timeout: float) -> None:
        """Waits for the function that is running, and leaves out the rest."""
        with self._starting:
            self._closed = True
        self._queue.put(lambda: None)
        if self._thread.ident is not None and not self.is_current_thread():
            self._thread.join(timeout)

    def _run(self) -> None:
        while True:
            function = self._queue.get()
            if self._closed:
                return
            try:
                function()
            except Exception:
                _log.exception("a callback failed")
