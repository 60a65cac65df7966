"""One watch connection, read as events."""

import json
import time
from collections.abc import Callable, Generator, Iterator
from http.client import HTTPResponse
from typing import TypeVar

from ._socket import DeadlineSocket
from ._transport import (
    MAX_REPLY_BYTES,
    NETWORK_ERRORS,
    SHAPE_ERRORS,
    Failures,
    Reply,
    Server,
    Transport,
    interpret,
    read_body,
)
from ._wire import decode
from .engine import Summary
from .errors import RateLimited, RegistryError, Unavailable
from .replies import Event, Listing

T = TypeVar("T")

_POST_SECONDS = 4.0


class Watch:
    """The events of one connection to one replica. Iterate once; close() ends it from any thread."""

    def __init__(
        self, transport: Transport, target: str, probe: str, timeout: float, silence: float, body: bytes | None = None
    ) -> None:
        self._transport = transport
        self._target = target
        self._probe = probe
        self._body = body
        self._timeout = timeout
        self._silence = silence
        self._socket: DeadlineSocket | None = None
        self._closed = False
        self._server: Server | None = None

    def __iter__(self) -> Generator[Event, None, None]:
        """Yields a snapshot, then changes. Raises Unavailable when the stream breaks or falls silent."""
        failures = Failures()
        for server in self._transport.in_order():
            started, self._server = False, server
            try:
                sock = self._socket = self._transport.connect(server, time.monotonic() + self._timeout)
                if self._closed:
                    return
                headers = {"Accept": "text/event-stream"}
                with self._transport.send(
                    server, sock, "POST" if self._body else "GET", self._target, self._body, headers
                ) as response:
                    if response.status != 200:
                        interpret(response, read_body(response))
                    for event in self._events(sock, response):
                        started = True
                        yield event
                raise Unavailable("the watch ended")
            except (Unavailable, RateLimited) as error:
                failures.add(server, error)
            except RegistryError:
                raise
            except (*NETWORK_ERRORS, *SHAPE_ERRORS) as error:
                failures.add(server, error)
            finally:
                self._discard_socket()
            if self._closed:
                return
            self._transport.avoid(server)
            if started:
                break
        raise failures.error()

    def close(self) -> None:
        self._closed = True
        if self._socket is not None:
            self._socket.interrupt()

    def _post(self, target: str, body: bytes, parse: Callable[[Reply], T]) -> T:
        """Sends a request to this watch's own replica."""
        assert self._server is not None
        return self._transport.call("POST", target, parse, min(self._timeout, _POST_SECONDS), body, only=self._server)

    def _prefer_settled(self) -> bool:
        """Looks for a settled replica other than this watch's, and has the next watch start there."""
        return self._server is not None and self._transport.prefer_settled(self._server, self._probe)

    def _discard_socket(self) -> None:
        if self._socket is not None:
            self._socket.discard()

    def _events(self, sock: DeadlineSocket, response: HTTPResponse) -> Iterator[Event]:
        kind, data = "", bytearray()
        sock.deadline = time.monotonic() + self._silence
        try:
            while True:
                line = response.readline(MAX_REPLY_BYTES - len(data))
                if not line.endswith(b"\n"):
                    return
                name, _, value = line.rstrip(b"\r\n").partition(b":")
                if name == b"event":
                    kind = value.strip().decode()
                elif name == b"data":
                    data += value + b"\n"
                elif not line.strip():
                    # Comments and unknown events do not reset the deadline: a proxy may send them for a dead replica.
                    event = _parse(kind, data)
                    if event:
                        yield event
                        sock.deadline = time.monotonic() + self._silence
                    kind, data = "", bytearray()
        except TimeoutError:
            raise Unavailable(f"the watch was silent for {self._silence:g} s") from None


def _parse(kind: str, data: bytearray) -> Event | None:
    if kind in ("engine", "down"):
        return Event(kind=kind, engines=(decode(Summary, json.loads(data)),))
    if kind in ("snapshot", "bookmark"):
        listing = decode(Listing, json.loads(data))
        return Event(kind=kind, engines=listing.engines, settled=listing.settled)
    return None
