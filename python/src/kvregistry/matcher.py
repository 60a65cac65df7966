"""Pairs the two sides of a transfer by its id, since each engine gives the request an id of its own."""

import logging
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from . import _fork
from .client import _check_seconds
from .errors import Invalid

_log = logging.getLogger("kvregistry")

_OTHER = {"producer": "consumer", "consumer": "producer"}


@dataclass(frozen=True)
class Match:
    """A transfer, as one of its sides sees it."""

    transfer_id: str
    request_id: str
    """This side's own id, which is the one to report to its engine."""
    peer_request_id: str
    peer_data: Any


class Unmatched(Exception):
    """One side of a transfer will not be matched with the other."""

    def __init__(self, detail: str, transfer_id: str = "", request_id: str = "") -> None:
        super().__init__(detail)
        self.transfer_id = transfer_id
        self.request_id = request_id


class TransferTimeout(Unmatched, TimeoutError):
    """The other side did not come in time."""


class Ticket:
    """One side's place in a Matcher."""

    def __init__(
        self, matcher: "Matcher", side: str, transfer_id: str, request_id: str, data: Any, deadline: float
    ) -> None:
        self.side = side
        self.transfer_id = transfer_id
        self.request_id = request_id
        self._matcher = matcher
        self._data = data
        self._deadline = deadline
        self._outcome: Match | Unmatched | None = None
        self._resolved = threading.Event()

    def done(self) -> bool:
        """Reports, without blocking, whether result() would return or raise at once."""
        self._matcher._expire()
        return self._outcome is not None

    def result(self) -> Match:
        """Waits for the other side. Raises TransferTimeout at the deadline, or Unmatched after cancel()."""
        while not self.done():
            self._resolved.wait(self._deadline - time.monotonic())
        if isinstance(self._outcome, Unmatched):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def cancel(self) -> None:
        """Withdraws this side, as when its request is aborted. After a match it does nothing."""
        with self._matcher._lock:
            if self._outcome is None:
                self._matcher._waiting.pop(self.transfer_id, None)
                self._fail(Unmatched, "it was cancelled")

    def _resolve(self, outcome: Match | Unmatched) -> None:
        self._outcome, self._data = outcome, None
        self._resolved.set()

    def _fail(self, kind: type[Unmatched], why: str) -> None:
        detail = f"transfer {self.transfer_id!r} ({self.side} request {self.request_id!r}): {why}"
        self._resolve(kind(detail, self.transfer_id, self.request_id))


class Matcher:
    """Holds the side of each transfer that came first, for at most timeout seconds. It is safe across threads."""

    def __init__(self, *, max_waiting: int = 4096, timeout: float = 30.0) -> None:
        if max_waiting < 1:
            raise Invalid(f"max_waiting is {max_waiting}: want at least 1")
        self._max_waiting = max_waiting
        self._timeout = _check_seconds("timeout", timeout)
        self._lock = threading.Lock()
        self._waiting: OrderedDict[str, Ticket] = OrderedDict()  # by deadline, as all have one timeout
        _fork.track(self)

    def __len__(self) -> int:
        self._expire()
        return len(self._waiting)

    def offer(self, side: str, transfer_id: str | None, request_id: str, data: Any = None) -> Ticket | None:
        """Enters the "producer" or "consumer" side of a transfer, with data for the other side, such as block ids.

        Without a transfer id it logs a warning and returns None. Offering the same request again returns its ticket.
        Raises Unmatched if the table is full, or if another request waits on the same side with this transfer id.
        """
        if side not in _OTHER:
            raise Invalid(f'side is {side!r}: want "producer" or "consumer"')
        if not transfer_id:
            _log.warning(
                "%s request %r has no transfer_id, so it cannot be matched; check the router", side, request_id
            )
            return None
        self._expire()
        with self._lock:
            ticket = Ticket(self, side, transfer_id, request_id, data, time.monotonic() + self._timeout)
            first = self._waiting.get(transfer_id)
            if first is None:
                if len(self._waiting) >= self._max_waiting:
                    detail = f"transfer {transfer_id!r}: {self._max_waiting} are waiting already; raise max_waiting"
                    raise Unmatched(detail, transfer_id, request_id)
                self._waiting[transfer_id] = ticket
            elif first.side != side:
                del self._waiting[transfer_id]
                ticket._resolve(Match(transfer_id, request_id, first.request_id, first._data))
                first._resolve(Match(transfer_id, first.request_id, request_id, data))
            elif first.request_id == request_id:
                return first
            else:
                detail = f"transfer {transfer_id!r} already has the {side} request {first.request_id!r}"
                raise Unmatched(detail, transfer_id, request_id)
            return ticket

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            while self._waiting and next(iter(self._waiting.values()))._deadline <= now:
                _, ticket = self._waiting.popitem(last=False)
                ticket._fail(TransferTimeout, f"no {_OTHER[ticket.side]} came in {self._timeout:g} s")

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
