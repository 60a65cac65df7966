"""Pairs the two sides of a transfer by its id, since each engine gives the request an id of its own."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _fork
from ._checks import check_seconds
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


@dataclass(eq=False)
class _Offer:
    """One side of a transfer. It changes under its matcher's lock."""

    side: str
    transfer_id: str
    request_id: str
    data: Any
    deadline: float
    outcome: Match | Unmatched | None = None
    resolved: threading.Event = field(default_factory=threading.Event)

    def resolve(self, outcome: Match | Unmatched) -> None:
        self.outcome, self.data = outcome, None
        self.resolved.set()

    def fail(self, kind: type[Unmatched], why: str) -> None:
        detail = f"transfer {self.transfer_id!r} ({self.side} request {self.request_id!r}): {why}"
        self.resolve(kind(detail, self.transfer_id, self.request_id))


class Ticket:
    """One side's place in a Matcher."""

    def __init__(self, offer: _Offer, expire: Callable[[], None], cancel: Callable[[_Offer], None]) -> None:
        self.side = offer.side
        self.transfer_id = offer.transfer_id
        self.request_id = offer.request_id
        self._offer, self._expire, self._cancel = offer, expire, cancel

    def done(self) -> bool:
        """Reports, without blocking, whether result() would return or raise at once."""
        self._expire()
        return self._offer.outcome is not None

    def result(self) -> Match:
        """Waits for the other side. Raises TransferTimeout at the deadline, or Unmatched after cancel()."""
        while not self.done():
            self._offer.resolved.wait(self._offer.deadline - time.monotonic())
        if isinstance(self._offer.outcome, Unmatched):
            raise self._offer.outcome
        assert self._offer.outcome is not None
        return self._offer.outcome

    def cancel(self) -> None:
        """Withdraws this side, as when its request is aborted. After a match it does nothing."""
        self._cancel(self._offer)


class Matcher:
    """Holds the side of each transfer that came first, for at most timeout seconds. It is safe across threads."""

    def __init__(self, *, max_waiting: int = 4096, timeout: float = 30.0) -> None:
        if max_waiting < 1:
            raise Invalid(f"max_waiting is {max_waiting}: want at least 1")
        self._max_waiting = max_waiting
        self._timeout = check_seconds("timeout", timeout)
        self._lock = threading.Lock()
        self._waiting: OrderedDict[str, tuple[_Offer, Ticket]] = OrderedDict()  # by deadline, as all have one timeout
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
            offer = _Offer(side, transfer_id, request_id, data, time.monotonic() + self._timeout)
            ticket = Ticket(offer, self._expire, self._cancel)
            first, first_ticket = self._waiting.get(transfer_id, (None, None))
            if first is None:
                if len(self._waiting) >= self._max_waiting:
                    detail = f"transfer {transfer_id!r}: {self._max_waiting} are waiting already; raise max_waiting"
                    raise Unmatched(detail, transfer_id, request_id)
                self._waiting[transfer_id] = (offer, ticket)
            elif first.side != side:
                del self._waiting[transfer_id]
                offer.resolve(Match(transfer_id, request_id, first.request_id, first.data))
                first.resolve(Match(transfer_id, first.request_id, request_id, data))
            elif first.request_id == request_id:
                return first_ticket
            else:
                detail = f"transfer {transfer_id!r} already has the {side} request {first.request_id!r}"
                raise Unmatched(detail, transfer_id, request_id)
            return ticket

    def _cancel(self, offer: _Offer) -> None:
        with self._lock:
            if offer.outcome is None:
                self._waiting.pop(offer.transfer_id, None)
                offer.fail(Unmatched, "it was cancelled")

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            while self._waiting and next(iter(self._waiting.values()))[0].deadline <= now:
                _, (offer, _) = self._waiting.popitem(last=False)
                offer.fail(TransferTimeout, f"no {_OTHER[offer.side]} came in {self._timeout:g} s")

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
