"""A connection with a deadline for a whole exchange, where a plain socket has only a timeout for each call."""

import contextlib
import io
import ipaddress
import os
import queue
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Address = tuple[str, int] | str
"""A host and a port, or the path of a Unix socket."""
Session = tuple[ssl.SSLContext, ssl.SSLSession | None]
"""A TLS session spares a server most of a handshake. It can be resumed only under the context that made it."""


class DeadlineSocket:
    """The part of a socket that http.client uses.

    Each call is tried before the deadline is looked at. So a thread that has waited long for the GIL still takes a
    reply that came in time, and releases the GIL as seldom as it can.
    """

    def __init__(
        self, address: Address, tls: ssl.SSLContext | None, deadline: float, resume: Session | None = None
    ) -> None:
        self.deadline = deadline
        if isinstance(address, str):
            self._socket = _connect_unix(address)
            return
        host, port = address
        self._socket = _connect(host, port, deadline)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls is not None:
                session = resume[1] if resume and resume[0] is tls else None
                self._socket = tls.wrap_socket(
                    self._socket, server_hostname=host, do_handshake_on_connect=False, session=session
                )
                self._retry(self._socket.do_handshake, select.POLLIN)
        except BaseException:
            self._socket.close()
            raise

    def session(self) -> Session | None:
        """The server's ticket comes with its first reply."""
        return (self._socket.context, self._socket.session) if isinstance(self._socket, ssl.SSLSocket) else None

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._retry(self._socket.send, select.POLLOUT, rest) :]

    def recv_into(self, buffer: Any) -> int:
        return self._retry(self._socket.recv_into, select.POLLIN, buffer)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), 1 << 16)

    def close(self) -> None:
        """Does nothing: http.client calls it while a reply that ends the connection is still unread."""

    def interrupt(self) -> None:
        """Ends a read that another thread is blocked in."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def discard(self) -> None:
        """Closes this process's descriptor and sends nothing, so that a forked child may call it."""
        self._socket.close()

    def _retry(self, call: Callable[..., T], event: int, *args: Any) -> T:
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                _await(self._socket, event, self.deadline)
            except ssl.SSLWantReadError:
                _await(self._socket, select.POLLIN, self.deadline)
            except ssl.SSLWantWriteError:
                _await(self._socket, select.POLLOUT, self.deadline)


class _Reader(io.RawIOBase):
    def __init__(self, source: DeadlineSocket) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._source.recv_into(buffer)


def _await(sock: socket.socket, event: int, deadline: float) -> None:
    poller = select.poll()  # select() fails on the high descriptors that a busy engine has
    poller.register(sock, event)
    if not poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
        raise TimeoutError("timed out")


def _connect_unix(path: str) -> socket.socket:
    """Such a connection is made at once, or fails at once if the listener's queue is full."""
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sock.setblocking(False)
        sock.connect(path)
        on_failure.pop_all()
        return sock


def _connect(host: str, port: int, deadline: float) -> socket.socket:
    failure = OSError(f"{host} has no address")
    addresses = _resolve(host, port, deadline)
    for tried, (family, kind, protocol, _, address) in enumerate(addresses):
        now = time.monotonic()
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family, kind, protocol))
                sock.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    sock.connect(address)
                _await(sock, select.POLLOUT, now + (deadline - now) / (len(addresses) - tried))
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
                on_failure.pop_all()
                return sock
        except OSError as error:
            failure = error
    raise failure


def _resolve(host: str, port: int, deadline: float) -> list[Any]:
    with contextlib.suppress(ValueError):
        family = socket.AF_INET if ipaddress.ip_address(host).version == 4 else socket.AF_INET6
        return [(family, socket.SOCK_STREAM, 0, "", (host, port))]

    # The resolver takes no deadline, so it gets a thread that can be left behind.
    answers: queue.SimpleQueue[list[Any] | OSError] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            answers.put(OSError(f"resolving {host}: {error}"))

    threading.Thread(target=ask, name="kvregistry-resolve", daemon=True).start()
    try:
        answer = answers.get(timeout=max(0.0, deadline - time.monotonic()))
    except queue.Empty:
        raise TimeoutError(f"resolving {host} timed out") from None
    if isinstance(answer, OSError):
        raise answer
    return answer
