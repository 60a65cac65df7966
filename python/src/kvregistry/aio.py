"""The watched table, for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace

from ._fleet import Change, end_of
from .client import Client
from .engine import Summary
from .replies import Event
from .table import _WatchedTable


class AsyncTable(_WatchedTable):
    """A Table for an event loop: the same reads, with waits that can be awaited.

    The watch runs on a thread of its own, so a busy loop does not make the table fall behind, nor a large snapshot
    stall the loop.
    """

    def __init__(
        self,
        client: Client,
        *,
        role: str | None = None,
        model: str | None = None,
        revision: str | None = None,
        labels: Mapping[str, str] | None = None,
        silence: float = 12.0,
    ) -> None:
        self._waiters: set[asyncio.Future[None]] = set()
        super().__init__(client, role, model, revision, labels, silence)

    async def __aenter__(self) -> "AsyncTable":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stops watching, and ends every changes(). The table keeps its last contents."""
        await asyncio.to_thread(self._close)
        self._after_event(None, [])

    async def wait(self, condition: Callable[[], object] | None = None, timeout: float = 10.0) -> None:
        """Waits as Table.wait does. condition is called on the loop."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while True:
            wakeup = self._subscribe()
            try:
                if self._condition_met(condition):
                    return
                if loop.time() >= deadline:
                    raise self._timeout_error(timeout)
                await asyncio.wait([wakeup], timeout=deadline - loop.time())
            finally:
                self._unsubscribe(wakeup)

    async def changes(self) -> AsyncIterator[Change]:
        """Yields the engines that are there, then what changes, until the table is closed.

        Nothing queues for a slow reader: it skips the states that it missed, and still gets a "down" for each boot
        that it has seen, before that boot's successor.
        """
        seen: dict[str, Summary] = {}
        while not self._stop.is_set():
            wakeup = self._subscribe()
            try:
                now = {engine.name: engine for engine in self.engines()}
                for name, held in seen.items():
                    down = end_of(held, now.get(name))
                    if down:
                        reason = self._fleet.reasons.get((name, held.boot_id))
                        yield Change(replace(down, reason=reason) if reason else down, held)
                for name, engine in now.items():
                    before = seen.get(name)
                    if engine is not before and engine != before:
                        yield Change(engine, before if before and before.boot_id == engine.boot_id else None)
                seen = now
                if not self._stop.is_set():
                    await wakeup
            finally:
                self._unsubscribe(wakeup)

    def _subscribe(self) -> "asyncio.Future[None]":
        wakeup: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._changed:
            self._waiters.add(wakeup)
        return wakeup

    def _unsubscribe(self, wakeup: "asyncio.Future[None]") -> None:
        with self._changed:
            self._waiters.discard(wakeup)

    def _after_event(self, event: Event | None, changes: list[Change]) -> None:
        with self._changed:
            waiters, self._waiters = self._waiters, set()
        for wakeup in waiters:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                wakeup.get_loop().call_soon_threadsafe(_wake, wakeup)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._waiters = set()


def _wake(wakeup: "asyncio.Future[None]") -> None:
    if not wakeup.done():
        wakeup.set_result(None)
