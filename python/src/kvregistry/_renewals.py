"""Asks the replicas for one lease's renewals. It mirrors the Go client.

A slow replica gets no second request, and keeps its connection: giving up and dialling again would add to its load just
when it has too much.
"""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass
class _State:
    busy: bool = False
    slow: bool = False
    """The last renewal took its whole timeout or longer, which doubles the next one's."""
    not_before: float = 0.0


@dataclass(frozen=True)
class _Answer(Generic[T]):
    server: Server
    sent: float
    outcome: T | Exception
    take: Take[T]


class Renewals(Generic[T]):
    """begin() is called as each renewal is sent, and returns what takes its outcome, if that still counts."""

    def __init__(
        self,
        transport: Transport,
        target: str,
        parse: Callable[[Reply], T],
        ttl: Callable[[], int],
        begin: Callable[[], Take[T]],
    ) -> None:
        self._transport, self._target, self._parse, self._ttl, self._begin = transport, target, parse, ttl, begin
        self._states: dict[str, _State] = {}
        self._answers: queue.SimpleQueue[_Answer[T] | None] = queue.SimpleQueue()
        self._unasked: list[Server] = []
        self._hedge_due = self._latest = 0.0

    def stop(self) -> None:
        self._answers.put(None)

    def run(self) -> None:
        jitter = Backoff().jitter
        due, overdue = time.monotonic() + jitter(interval(self._ttl())), False
        while True:
            wake = min(due, self._hedge_due) if self._unasked else due
            try:
                answer = self._answers.get(timeout=max(0.0, wake - time.monotonic()))
            except queue.Empty:
                if wake < due:
                    self._ask_next()
                    continue
            else:
                if answer is None:
                    return
                self._judge(answer)
                if not overdue:
                    continue
            due, self._unasked = time.monotonic() + jitter(interval(self._ttl())), self._transport.in_order()
            overdue = not self._ask_next()

    def _ask_next(self) -> bool:
        """Asks the round's next replica that may be asked. All are within one interval, however many hang."""
        while self._unasked:
            server, now = self._unasked.pop(0), time.monotonic()
            state = self._states.setdefault(server.url, _State())
            if state.busy or now < state.not_before:
                continue
            state.busy, self._hedge_due = True, now + interval(self._ttl()) / len(self._transport.servers)
            timeout = _timeout(self._ttl()) * (2 if state.slow else 1)
            try:
                threading.Thread(target=self._ask, args=(server, timeout), name="kvregistry-renew", daemon=True).start()
            except RuntimeError:  # The process is out of threads.
                self._ask(server, timeout)
            return True
        return False

    def _ask(self, server: Server, timeout: float) -> None:
        sent, take = time.monotonic(), self._begin()
        try:
            outcome: T | Exception = self._transport.call("POST", self._target, self._parse, timeout, only=server)
        except Exception as error:
            outcome = error
        self._answers.put(_Answer(server, sent, outcome, take))

    def _judge(self, answer: _Answer[T]) -> None:
        now, timeout, outcome = time.monotonic(), _timeout(self._ttl()), answer.outcome
        # A longer pause than the timeout would cost the lease, whoever asks for it.
        pause = min(outcome.retry_after, timeout) if isinstance(outcome, RegistryError) else 0.0
        self._states[answer.server.url] = _State(slow=now - answer.sent >= timeout, not_before=now + pause)
        if answer.sent < self._latest:
            return
        if not isinstance(outcome, Unavailable | RateLimited):
            self._transport.prefer(answer.server)
            self._latest, self._unasked = answer.sent, []
        elif self._ask_next():
            return
        answer.take(outcome)
