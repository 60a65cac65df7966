"""HTTP to a set of replicas: kept-alive connections, a deadline for each attempt, and failover."""

import contextlib
import http.client
import json
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from . import _fork
from ._socket import Address, DeadlineSocket, Session
from .errors import Invalid, NotModified, RateLimited, RegistryError, Unavailable, _from_problem

T = TypeVar("T")

NETWORK_ERRORS = (OSError, http.client.HTTPException)
SHAPE_ERRORS = (ValueError, TypeError, KeyError, RecursionError)
MAX_REPLY_BYTES = 1 << 30
_MAX_IDLE = 8
_PROBE_SECONDS = 2.0
# This keeps a proxy's mistake from holding an engine out of routing for long.
_LONGEST_RETRY_AFTER = 15


@dataclass(frozen=True)
class Reply:
    data: Any
    etag: str
    settled: bool
    stale: bool


class Server:
    """One replica's address, and the idle connections to it."""

    def __init__(self, url: str) -> None:
        """Takes a canonical URL, as _files gives it, or unix:PATH."""
        is_unix = url.startswith("unix:")
        parts = urlsplit("http://agent" if is_unix else url)
        self.url = url
        self.secure = parts.scheme == "https"
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if self.secure else 80)
        self.address: Address = url.removeprefix("unix:") if is_unix else (self.host, self.port)
        self.prefix = parts.path
        self.idle: list[DeadlineSocket] = []
        self.session: Session | None = None

    def take_idle(self) -> DeadlineSocket | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def discard_idle(self) -> None:
        for sock in iter(self.take_idle, None):
            sock.discard()


class _WatchSocket(DeadlineSocket):
    """Breaks once its server has left the server file. A watch reads at least a bookmark every 5 s."""

    is_listed: Callable[[], bool]

    def recv_into(self, buffer: Any) -> int:
        if not self.is_listed():
            raise ConnectionAbortedError("it is no longer in the server file")
        return super().recv_into(buffer)


class Transport:
    """Takes no lock, so any thread and any forked child may use it."""

    def __init__(
        self, urls: Callable[[], Sequence[str]], token: Callable[[], str], tls: Callable[[], ssl.SSLContext]
    ) -> None:
        """Each argument is asked again at each use. tls is not asked until a server needs it."""
        self._urls, self._token, self._tls = urls, token, tls
        self._listed: tuple[Sequence[str], list[Server]] = ((), [])
        self._preferred = self.servers[0].url
        if any(server.secure for server in self.servers):
            tls()  # so that a bad file is an error now
        _fork.track(self)

    @property
    def servers(self) -> list[Server]:
        """The replicas that are listed now. Those that stay in the list keep their idle connections."""
        urls = self._urls()
        old_urls, old = self._listed
        if urls == old_urls:
            return old
        known = dict(zip(old_urls, old, strict=True))
        servers = [known.pop(url) if url in known else Server(url) for url in urls]
        self._listed = (urls, servers)
        for server in known.values():
            server.discard_idle()
        return servers

    def close(self) -> None:
        for server in self._listed[1]:
            server.discard_idle()

    _after_fork = close

    def in_order(self) -> list[Server]:
        servers = self.servers
        first = next((i for i, server in enumerate(servers) if server.url == self._preferred), 0)
        return [*servers[first:], *servers[:first]]

    def prefer(self, server: Server) -> None:
        """Makes later requests start at this replica."""
        self._preferred = server.url

    def avoid(self, server: Server) -> None:
        """Makes later requests start at the next replica."""
        servers = self.in_order()
        if servers[0].url == server.url:
            self._preferred = next((other.url for other in servers if other.url != server.url), server.url)

    def call(
        self,
        method: str,
        target: str,
        parse: Callable[[Reply], T],
        timeout: float,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        only: Server | None = None,
    ) -> T:
        """Tries each replica once, for timeout seconds, until one is neither stale, unavailable nor rate limited."""
        failures = Failures()
        stale: list[tuple[float, T | RegistryError]] = []
        for server in [only] if only else self.in_order():
            try:
                response, content = self._exchange(server, method, target, body, headers or {}, timeout)
                age = _staleness(response)
                try:
                    answer: T | RegistryError = parse(interpret(response, content))
                except RegistryError as error:
                    answer = error
                if isinstance(answer, Unavailable | RateLimited):
                    failures.add(server, answer)
                elif age is not None:
                    stale.append((age, answer))
                else:
                    return _unless_refused(answer)
            except (Unavailable, *NETWORK_ERRORS, *SHAPE_ERRORS) as error:
                if isinstance(error, Invalid):  # a ValueError too, but the caller's own
                    raise
                failures.add(server, error)
            self.avoid(server)
        if stale:
            return _unless_refused(min(stale, key=lambda aged: aged[0])[1])
        raise failures.error()

    def prefer_settled(self, current: Server, target: str) -> bool:
        """Makes later requests start at another replica whose answer is settled, if there is one."""
        for server in self.servers:
            if server.url != current.url:
                with contextlib.suppress(RegistryError, *NETWORK_ERRORS, *SHAPE_ERRORS):
                    if interpret(*self._exchange(server, "GET", target, None, {}, _PROBE_SECONDS)).settled:
                        self.prefer(server)
                        return True
        return False

    def connect(self, server: Server, deadline: float) -> DeadlineSocket:
        """Opens a connection for a watch."""
        sock = _WatchSocket(server.address, self._tls_for(server), deadline, server.session)
        sock.is_listed = lambda: any(listed.url == server.url for listed in self.servers)
        return sock

    def _tls_for(self, server: Server) -> ssl.SSLContext | None:
        try:
            return self._tls() if server.secure else None
        except Invalid as error:  # The first https server has just been listed. Another may still answer.
            raise Unavailable(error.detail) from None

    def send(
        self,
        server: Server,
        sock: DeadlineSocket,
        method: str,
        target: str,
        body: bytes | None,
        headers: Mapping[str, str],
    ) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(server.host, server.port)
        connection.sock = sock
        own = {"User-Agent": "kvregistry-python"}
        token = self._token()
        if token:
            own["Authorization"] = f"Bearer {token}"
        # A server that refuses a large body hangs up before it has all come, and its reply says why.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, server.prefix + target, body, {**own, **headers})
        return connection.getresponse()

    def _exchange(
        self, server: Server, method: str, target: str, body: bytes | None, headers: Mapping[str, str], timeout: float
    ) -> tuple[http.client.HTTPResponse, bytes]:
        deadline = time.monotonic() + timeout
        while True:
            reused = server.take_idle()
            sock = reused or DeadlineSocket(server.address, self._tls_for(server), deadline, server.session)
            sock.deadline = deadline
            try:
                with self.send(server, sock, method, target, body, headers) as response:
                    content = read_body(response)
            except BaseException as error:
                sock.discard()
                # The server may have closed an idle connection. Every request of the API is safe to repeat.
                if reused and isinstance(error, ConnectionError | ssl.SSLError):
                    continue
                if isinstance(error, TimeoutError):
                    server.discard_idle()  # they are likely to hang as well
                raise
            if not reused:
                server.session = sock.session()
            if response.will_close or len(server.idle) >= _MAX_IDLE:
                sock.discard()
            else:
                server.idle.append(sock)
            return response, content


class Failures:
    """Why each replica gave no answer."""

    def __init__(self) -> None:
        self._details: list[str] = []
        self._retry_after = 0.0
        self._rate_limit: RateLimited | None = None

    def add(self, server: Server, error: Exception) -> None:
        if isinstance(error, RateLimited):
            self._rate_limit = self._rate_limit or error
        elif isinstance(error, Unavailable):
            self._details.append(f"{server.url}: {error.detail}")
            self._retry_after = max(self._retry_after, error.retry_after)
        elif isinstance(error, NETWORK_ERRORS):
            self._details.append(f"{server.url}: {error}")
        else:
            self._details.append(f"{server.url}: not a kvregistry reply ({error})")

    def error(self) -> RegistryError:
        """Returns a rate limit if a replica gave one, as that says more than an absence."""
        unavailable = Unavailable("; ".join(self._details))
        unavailable.retry_after = self._retry_after
        return self._rate_limit or unavailable


def _unless_refused(answer: T | RegistryError) -> T:
    if isinstance(answer, RegistryError):
        raise answer
    return answer


def _staleness(response: http.client.HTTPResponse) -> float | None:
    """Returns the seconds since the replica reached etcd, or None if its answer is fresh."""
    age = response.getheader("Kvregistry-Stale")
    return None if age is None else float(age)


def read_body(response: http.client.HTTPResponse) -> bytes:
    parts, size = [], 0
    for part in iter(lambda: response.read(1 << 20), b""):
        parts.append(part)
        size += len(part)
        if size > MAX_REPLY_BYTES:
            raise http.client.HTTPException(f"the reply is over {MAX_REPLY_BYTES} bytes")
    if response.length:
        raise http.client.IncompleteRead(b"", response.length)
    return b"".join(parts)


def interpret(response: http.client.HTTPResponse, content: bytes) -> Reply:
    """Returns a successful reply, and raises any other as its error."""
    stale = _staleness(response) is not None
    settled = not stale and response.getheader("Kvregistry-Settled") != "false"
    if response.status in (200, 204):
        data = json.loads(content) if response.status == 200 else None
        return Reply(data, response.getheader("ETag", ""), settled, stale)
    if response.status == 304:
        error: RegistryError = NotModified("the reply has not changed")
    else:
        try:
            error = _from_problem(json.loads(content))
        except SHAPE_ERRORS:
            # A proxy's 404 or 502 must not be mistaken for the registry's answer about an engine.
            error = Unavailable(f"HTTP {response.status} that is not from kvregistry: {content[:100]!r}")
    if response.status >= 500 and type(error) is RegistryError:
        error = Unavailable(str(error))
    error.settled, error.stale = error.settled and settled, stale
    with contextlib.suppress(ValueError):
        error.retry_after = min(max(0, int(response.getheader("Retry-After", "0"))), _LONGEST_RETRY_AFTER)
    raise error
