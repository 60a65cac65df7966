"""Publishes a process's ranks, or its warning: through the agent, or without one under a lease of its own."""

import atexit
import functools
import logging
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ...client import Client
from ...engine import Model, Rank, Spec, Worker
from ...registration import Registration
from .. import agent_path
from . import agent
from .settings import Settings, read

_log = logging.getLogger("kvregistry")

_PROBE_INTERVAL = 0.5
_PROBE_TIMEOUT = 2.0
_MISSES_TO_UNREADY = 3
_MISSES_TO_WARN = 120
_MAX_WARNING_BYTES = 512


class Publisher:
    """Registers some ranks of an engine that has no agent, from threads of its own. Only close() waits.

    The holder of the first rank also keeps the engine unready while its endpoint does not listen. The Publisher closes
    the client.
    """

    def __init__(self, client: Client, settings: Settings, spec: Spec, workers: Sequence[Worker]) -> None:
        self._client = client
        self._probe = settings.probe if any(worker.rank == Rank() for worker in workers) else None
        self.registration = Registration(
            client,
            settings.name,
            spec,
            workers,
            boot_id=settings.boot_id,
            ttl=settings.ttl,
            ready=self._probe is None,
        )
        self._stop = threading.Event()
        self._prober: threading.Thread | None = None

    def start(self) -> None:
        """Make this the last step of a start-up: the spec that it registers is fixed for the boot."""
        if self._probe is not None:
            prober = threading.Thread(target=self._follow, args=(self._probe,), name="kvregistry-probe", daemon=True)
            prober.start()
            self._prober = prober
        self.registration.start()
        _log.info("kvregistry: registering %s as boot %s", self.registration.name, self.registration.boot_id)

    def update(self, workers: Sequence[Worker]) -> None:
        """Replaces the ranks, after memory was registered again. Peers drop what they had."""
        self.registration.update(workers=workers)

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


def publisher_of(settings: Settings, spec: Spec, workers: Sequence[Worker]) -> Publisher | agent.Report:
    """One process may publish all ranks, or each its own under the same spec."""
    return agent.Report(settings, spec, workers) if settings.agent else Publisher(Client(), settings, spec, workers)


class _WarningClient(Client):
    """Registers a warning under a provisional spec, which leaves the engine's real spec to whoever registers it."""

    def __init__(self, warning: str) -> None:
        super().__init__()
        self._fields = {"provisional": True, "warnings": [warning]}

    def _call(self, *args: Any, body: Mapping[str, Any] | None = None, **options: Any) -> Any:
        return super()._call(*args, body=body and {**body, **self._fields}, **options)


def warn(text: str) -> None:
    """Adds to the engine's warnings in the registry. It returns at once."""
    short = text.encode(errors="replace")[:_MAX_WARNING_BYTES].decode(errors="ignore")
    if agent_path():
        agent.warn(agent_path(), short)
        return
    # The setting that was wrong must not also stop its report.
    settings = read({key: os.environ.get(key, "") for key in ("KVREGISTRY_NAME", "KVREGISTRY_ENDPOINT")}, role="")
    _warn_once(os.getpid(), settings.name, settings.endpoint, short)


@functools.cache
def _warn_once(pid: int, name: str, endpoint: str, text: str) -> Registration:
    registration = Registration(_WarningClient(text), name, Spec(role="", model=Model(""), endpoint=endpoint)).start()
    atexit.register(registration.close)
    return registration
