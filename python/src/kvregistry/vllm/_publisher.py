"""Keeps one DP engine registered, and ready while its API server listens."""

import logging
import socket
import threading
from collections.abc import Sequence

from ..client import Client
from ..engine import Spec, Worker
from ..registration import Registration
from ._settings import Settings

_log = logging.getLogger("kvregistry")

_PROBE_INTERVAL = 0.5
_PROBE_TIMEOUT = 2.0
_MISSES_TO_UNREADY = 3
_MISSES_TO_WARN = 120


class Publisher:
    """Publishes from threads of its own: only close() waits for the registry."""

    def __init__(self, client: Client, settings: Settings, spec: Spec, workers: Sequence[Worker]) -> None:
        self._client = client
        self.registration = Registration(
            client, settings.name, spec, workers, ttl=settings.ttl, ready=settings.probe is None
        ).start()
        self._stop = threading.Event()
        self._prober = None
        if settings.probe is not None:
            self._prober = threading.Thread(
                target=self._follow, args=(settings.probe,), name="kvregistry-probe", daemon=True
            )
            self._prober.start()

    def close(self) -> None:
        self._stop.set()
        if self._prober is not None:
            self._prober.join(_PROBE_TIMEOUT)
        self.registration.close()
        self._client.close()

    def _follow(self, address: tuple[str, int]) -> None:
        # The API server is another process. It listens seconds after the engine is up, and can die without it.
        ready, misses = False, 0
        while True:
            try:
                socket.create_connection(address, _PROBE_TIMEOUT).close()
                misses = 0
            except OSError as error:
                misses += 1
                if misses == (_MISSES_TO_UNREADY if ready else _MISSES_TO_WARN):
                    _log.warning("%s is unready: its endpoint %s:%d: %s", self.registration.name, *address, error)
            if self._stop.is_set():
                return
            if misses == (_MISSES_TO_UNREADY if ready else 0):
                ready = not ready
                self.registration.update(ready=ready)
            if self._stop.wait(_PROBE_INTERVAL):
                return
