"""The plug-ins' side of the agent's Unix socket. The agent's internal/agent/socket describes the requests.

The agent holds the boot id, the lease and the credentials. Nothing here waits for it on the caller's thread.
"""

import contextlib
import functools
import http.client
import json
import logging
import select
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ... import _fork
from ..._wire import encode
from ...engine import Spec, Worker
from .settings import Settings

_log = logging.getLogger("kvregistry")

_RETRY_SECONDS = 1.0
_REPORT_HEAD = b"POST /report HTTP/1.1\r\nHost: agent\r\nTransfer-Encoding: chunked\r\n\r\n"


class _Exchange:
    """Talks to the agent from a thread of its own, and starts over when the connection breaks."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._closed = threading.Event()
        self._socket: socket.socket | None = None
        _fork.track(self)

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvregistry-agent", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _after_fork(self) -> None:
        """A child's copy of the connection would hide the end of its parent from the agent."""
        self._closed = threading.Event()
        if self._socket is not None:
            self._socket.close()

    def _talk(self, connection: socket.socket) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        has_warned = False
        while not self._closed.is_set():
            try:
                with socket.socket(socket.AF_UNIX) as self._socket:
                    self._socket.settimeout(None)  # whatever default the engine has set
                    self._socket.connect(self._path)
                    if not self._closed.is_set():
                        self._talk(self._socket)
                return
            except (OSError, http.client.HTTPException) as error:
                if not has_warned and not self._closed.is_set():
                    has_warned = True
                    _log.warning("kvregistry cannot reach the agent at %s, and keeps trying: %s", self._path, error)
            self._closed.wait(_RETRY_SECONDS)


class Stream(_Exchange):
    """Keeps the agent told of the latest value, which counts until close() or the end of this process."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._changed = threading.Event()

    def send(self, report: Mapping[str, object]) -> None:
        """The first call comes before start()."""
        self._latest = encode(report)
        self._changed.set()

    def _talk(self, connection: socket.socket) -> None:
        connection.sendall(_REPORT_HEAD)
        ended = select.poll()
        ended.register(connection, select.POLLIN)
        while True:
            self._changed.clear()
            connection.sendall(_chunk(self._latest))
            while not self._changed.wait(_RETRY_SECONDS):
                if ended.poll(0):
                    raise ConnectionResetError("it has ended the report")


class Report(Stream):
    """Gives the agent some ranks of its engine."""

    def __init__(self, settings: Settings, spec: Spec, workers: Sequence[Worker]) -> None:
        super().__init__(settings.agent)
        self._dp = settings.dp_offset
        if settings.dp_ranks:  # vLLM describes one DP rank, and the agent registers all behind its endpoint as one.
            spec = replace(spec, parallel=replace(spec.parallel, dp=settings.dp_ranks, dp_offset=0))
        self._facts = {
            "spec": spec,
            "checkpoint": settings.checkpoint,
            "switches": settings.switches,
            "port_offset": settings.port_offset or 0,
            "multi_port": settings.port_offset is not None,
            "dp_rank": settings.dp_index,
        }
        self.update(workers)

    def start(self) -> None:
        """Make this the last step of a start-up: the spec that the agent registers is fixed for the boot."""
        super().start()
        _log.info("kvregistry: registering through the agent at %s", self._path)

    def update(self, workers: Sequence[Worker]) -> None:
        """Replaces the ranks, after memory was registered again. Peers drop what they had."""
        placed = [replace(worker, rank=replace(worker.rank, dp=worker.rank.dp + self._dp)) for worker in workers]
        self.send({**self._facts, "workers": placed})


class _Warning(_Exchange):
    def __init__(self, path: str, text: str) -> None:
        super().__init__(path)
        self._text = text

    def _talk(self, connection: socket.socket) -> None:
        connection.sendall(_REPORT_HEAD + _chunk(encode({"stock": self._text})) + _chunk(b""))
        connection.recv(1)


@functools.cache
def warn(path: str, text: str) -> None:
    """Has the agent register its engine as stock, with this warning."""
    _Warning(path, text).start()


class BootListener(_Exchange):
    """Calls on_boot(name, boot_id) once the agent registers the plug-ins' facts. For a stock engine it never does."""

    def __init__(self, settings: Settings, on_boot: Callable[[str, str], object]) -> None:
        super().__init__(settings.agent)
        self._target = f"/boot?port_offset={settings.port_offset or 0}&switches={settings.switches}"
        self._on_boot = on_boot

    def _talk(self, connection: socket.socket) -> None:
        agent = http.client.HTTPConnection("agent")
        agent.sock = connection
        agent.request("GET", self._target)
        with agent.getresponse() as response:
            if response.status != 200:
                raise http.client.HTTPException(f"it answers {response.status}")
            boot = json.load(response)
        self._on_boot(boot["name"], boot["boot_id"])


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
