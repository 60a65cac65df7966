"""Asks the replicas for one lease's renewals.

A slow replica gets no second request, and keeps its connection: giving up and dialling again would add to its load just
when it has too much.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ._backoff import Backoff
from ._transport import Reply, Server, Transport
from .errors import RateLimited, RegistryError, Unavailable

T = TypeVar("T")
Take = Callable[[T | Exception], None]


def interval(ttl: float) -> float:
    """Returns the longest time between two renewals."""
    return min(ttl / 3, 3.0)


def _timeout(ttl: float) -> float:
    """Leaves time for one more try, in case the connection has died in silence."""
    return min(ttl / 2, 5.0)


class Renewals(Generic[T]):
    """begin() is called as each renewal is sent, and returns what takes its outcome, if that still counts.

    Each replica has a thread, which sends by itself when its turn comes. Handing work between threads would take the
    GIL more often, and an engine may give that up only every few seconds.
    """

    def __init__(
        self,
        transport: Transport,
        target: str,
        parse: Callable[[Reply], T],
        ttl: Callable[[], int],
        begin: Callable[[], Take[T]],
    ) -> None:
        self._transport, self._target, self._parse, self._ttl, self._begin = transport, target, parse, ttl, begin
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._threads = 1
        self._failed: set[str] = set()
        self._latest = self._due = 0.0
        """When the last renewal that was answered was sent, and when the next is to be."""

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        self._due = self._after(time.monotonic())
        self._keep_asking(0)

    def _after(self, sent: float) -> float:
        return sent + Backoff().jitter(interval(self._ttl()))

    def _keep_asking(self, index: int) -> None:
        not_before, slow = 0.0, False
        while not self._stopped.is_set():
            servers = self._transport.servers
            self._add_threads(len(servers))
            wait = interval(self._ttl())
            if index < len(servers):
                wait = min(wait, max(self._turn_of(servers[index]), not_before) - time.monotonic())
            if wait > 0:
                self._stopped.wait(wait)
                continue
            sent, timeout = time.monotonic(), _timeout(self._ttl())
            retry_after = self._ask(servers[index], sent, 2 * timeout if slow else timeout)
            now = time.monotonic()
            # A longer pause than the timeout would cost the lease, whoever asks for it.
            not_before, slow = max(self._after(sent), now + min(retry_after, timeout)), now - sent >= timeout

    def _add_threads(self, wanted: int) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # If the process is out of threads, the next call tries.
            while self._threads < wanted:
                threading.Thread(
                    target=self._keep_asking, args=(self._threads,), name="kvregistry-renew", daemon=True
                ).start()
                self._threads += 1

    def _turn_of(self, server: Server) -> float:
        """All replicas are asked within one interval, however many hang."""
        urls = [each.url for each in self._transport.in_order()]
        place = urls.index(server.url) if server.url in urls else len(urls)
        return self._due + interval(self._ttl()) * place / len(urls)

    def _ask(self, server: Server, sent: float, timeout: float) -> float:
        """Returns the pause that the replica asks for."""
        take = self._begin()
        try:
            outcome: T | Exception = self._transport.call("POST", self._target, self._parse, timeout, only=server)
        except Exception as error:
            outcome = error
        if self._counts(server, sent, outcome):
            take(outcome)
        return outcome.retry_after if isinstance(outcome, RegistryError) else 0.0

    def _counts(self, server: Server, sent: float, outcome: T | Exception) -> bool:
        """A failure counts once every replica has failed, and nothing counts that a later answer has overtaken."""
        with self._lock:
            if sent < self._latest:
                return False
            if isinstance(outcome, Unavailable | RateLimited):
                self._failed.add(server.url)
                return all(each.url in self._failed for each in self._transport.servers)
            self._transport.prefer(server)
            self._latest, self._due, self._failed = sent, self._after(sent), set()
            return True
