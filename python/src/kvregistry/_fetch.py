"""Fetches the boot and version of a peer that a table shows. It mirrors Go's client/peerfetch.go."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ._checks import check_name
from ._subscription import SubscribedTable
from .engine import Summary
from .errors import Down, Superseded, Unavailable, VersionChanged
from .replies import Lookup

L = TypeVar("L", bound=Lookup)
T = TypeVar("T")

# How long the table gets to show an answer of an unsettled replica, which may itself be the one behind.
_UNSETTLED_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Query(Generic[L]):
    ask: Callable[..., L]
    """Takes boot_id, version and wait."""
    peer: str | None
    """None if an engine id stands for the name."""
    asker: str | None = None
    boot_id: str | None
    version: str | None
    wait: float


def fetch(table: SubscribedTable, query: Query[L], timeout: float, store: Callable[[L], T]) -> T:
    """Returns store(reply), which runs under the table's lock while the table shows the reply's boot and version."""
    name, names = query.peer or "", [check_name("name", name) for name in (query.peer, query.asker) if name]
    with contextlib.ExitStack() as following:
        following.callback(table.follow(*names))
        table.await_shown(names)  # With the watch broken, the request tells best what is wrong.
        wait, wait_until = query.wait, time.monotonic() + query.wait
        while True:
            shown, asker_boot = table.known(name), _live_boot(table, query.asker)
            reply = _ask(query, shown, wait)
            name = reply.engine.name
            following.callback(table.follow(name))  # An engine id has named it only now.
            with table.lock:
                _catch_up(table, shown, reply, timeout)
                if can_look_up(table.known(name), reply.engine) and _live_boot(table, query.asker) == asker_boot:
                    return store(reply)
            if time.monotonic() > wait_until + timeout:
                raise Unavailable(f"{name} has changed during each lookup for {timeout:g} s")
            wait = max(0.0, wait_until - time.monotonic())


def can_look_up(shown: Summary | None, fetched: Summary) -> bool:
    """Reports whether the table's entry is the fetched boot and version, with all its workers."""
    return (
        shown is not None
        and _has_workers(shown)
        and (shown.boot_id, shown.version) == (fetched.boot_id, fetched.version)
    )


def _has_workers(engine: Summary) -> bool:
    return engine.state not in ("down", "incomplete")


def _ask(query: Query[L], shown: Summary | None, wait: float) -> L:
    """Pins the request to what the table shows.

    If the table has nothing that the caller would take, or is behind, the caller's own query gets the registry's
    refusal, or tells what the table will show next.
    """
    if shown is not None and _has_workers(shown):
        allowed = str(query.boot_id or shown.boot_id).lower(), query.version or shown.version
        if allowed == (shown.boot_id, shown.version):
            with contextlib.suppress(Superseded, VersionChanged, Down):
                return query.ask(boot_id=shown.boot_id, version=shown.version, wait=wait)
    return query.ask(boot_id=query.boot_id, version=query.version, wait=wait)


def _catch_up(table: SubscribedTable, before: Summary | None, reply: Lookup, timeout: float) -> None:
    """Waits until the table shows the reply, or something new that may be later than the reply."""
    engine = reply.engine

    def has_news() -> bool:
        now = table.known(engine.name)
        may_be_later = now is not None and now is not before and now.generation >= engine.generation
        return not table.lacks(engine.name) and (may_be_later or can_look_up(now, engine))

    table.await_(has_news, timeout if reply.settled else min(timeout, _UNSETTLED_SECONDS))


def _live_boot(table: SubscribedTable, name: str | None) -> str | None:
    engine = table.get(name or "")
    return engine.boot_id if engine else None
