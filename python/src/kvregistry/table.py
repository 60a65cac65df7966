"""A namespace's engines in memory, kept current by a watch."""

import contextlib
import copy
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping

from . import _fork, legs, pooling
from ._backoff import Backoff
from ._fleet import Change, Fleet
from ._stream import Watch
from .client import Client
from .engine import Summary
from .errors import Forbidden, Invalid, NotFound, RegistryError, Unauthenticated, Unavailable
from .replies import Event, Pools, Transfer

_log = logging.getLogger("kvregistry")

# How often an unsettled table looks for a settled replica. A replica that has lost etcd keeps its stream alive with
# bookmarks, but reports no changes.
_PROBE_INTERVAL = 2.0


class _WatchedTable:
    """The watch and the reads that Table and AsyncTable share."""

    def __init__(
        self,
        client: Client,
        role: str | None,
        model: str | None,
        revision: str | None,
        labels: Mapping[str, str] | None,
        silence: float,
    ) -> None:
        self._client = client
        self._filtered = functools.partial(
            client.watch, role=role, model=model, revision=revision, labels=dict(labels or {}), silence=silence
        )
        self._watch = self._filtered()
        self._reopening = False
        self._fleet = Fleet()
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._synced = False
        self._error: RegistryError | None = None
        self._thread: threading.Thread | None = None
        _fork.track(self)
        self._ensure_watching()

    def _close(self) -> None:
        with self._changed:
            self._stop.set()
            self._watch.close()
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(self._client.timeout)

    @property
    def synced(self) -> bool:
        """Whether a snapshot has come. Until then an empty table says nothing about the fleet."""
        self._ensure_watching()
        return self._synced

    @property
    def settled(self) -> bool:
        """Whether the watch is alive and the registry is settled. If not, the table may be behind."""
        return self.synced and self._fleet.settled and self._error is None and not self._stop.is_set()

    @property
    def error(self) -> RegistryError | None:
        """Why the watch is broken; None while it is alive."""
        return self._error

    def get(self, name: str) -> Summary | None:
        self._ensure_watching()
        return self._fleet.engines.get(name)

    def engines(self) -> list[Summary]:
        """Returns every engine, by name."""
        self._ensure_watching()
        with self._changed:
            return [engine for _, engine in sorted(self._fleet.engines.items())]

    def ready(self, role: str | None = None, model: str | None = None, revision: str | None = None) -> list[Summary]:
        """Returns the engines that may be routed to, by name. The role "both" counts as "prefill" and as "decode"."""
        if role not in (None, "prefill", "decode", "both"):
            raise Invalid(f"role is {role!r}: want prefill, decode or both")
        return [
            engine
            for engine in self.engines()
            if engine.state == "ready" and (role is None or engine.role in (role, "both"))
            if model is None or engine.model.name == model
            if revision is None or engine.model.revision == revision
        ]

    def pools(self) -> Pools:
        """Calls kvregistry.pools on the table's engines."""
        with self._changed:
            engines, settled = self.engines(), self.settled
        return dataclasses.replace(pooling.pools(engines), settled=settled)

    def transfer(
        self,
        producer: str,
        consumer: str,
        *,
        producer_dp: int | None = None,
        consumer_dp: int | None = None,
        callback_url: str | None = None,
    ) -> Transfer:
        """Calls kvregistry.transfer on two of the table's engines.

        For a name that it does not hold, it raises NotFound, or Unavailable while the table may be behind.
        """
        return legs.transfer(
            self._require(producer),
            self._require(consumer),
            producer_dp=producer_dp,
            consumer_dp=consumer_dp,
            callback_url=callback_url,
        )

    def _require(self, name: str) -> Summary:
        engine = self.get(name)
        if engine:
            return engine
        if self.settled:
            raise NotFound(f"the table has no live engine named {name!r}")
        raise Unavailable(f"the table has no engine named {name!r}, and may be behind")

    def _condition_met(self, condition: Callable[[], object] | None) -> bool:
        if self.synced and (condition is None or condition()):
            return True
        if self._stop.is_set():
            raise RuntimeError("the table is closed")
        error = self._error
        if isinstance(error, Invalid | Unauthenticated | Forbidden):
            raise copy.copy(error)
        return False

    def _timeout_error(self, timeout: float) -> Exception:
        if self._error is not None or not self._synced:
            return Unavailable(f"no watch after {timeout:g} s: {self._error or 'no answer'}")
        return TimeoutError(f"the table did not meet the condition in {timeout:g} s")

    def _open(self) -> Watch:
        return self._filtered()

    def _reopen(self) -> None:
        """Ends this connection for a new one at once. That is no failure, as the snapshot tells what was missed."""
        with self._changed:
            self._reopening = True
            self._watch.close()

    def _apply(self, event: Event) -> list[Change]:
        return self._fleet.apply(event)

    def _after_event(self, event: Event | None, changes: list[Change]) -> None:
        """Runs after each event, and with None after the watch broke."""

    def _ensure_watching(self) -> None:
        if self._thread is None:
            with self._changed:
                if self._thread is None and not self._stop.is_set():
                    self._thread = threading.Thread(target=self._run, name="kvregistry-watch", daemon=True)
                    self._thread.start()

    def _after_fork(self) -> None:
        stopped = self._stop.is_set()
        self._changed, self._stop, self._thread = threading.Condition(), threading.Event(), None
        if stopped:
            self._stop.set()
        self._watch._discard_socket()
        self._error = Unavailable("the watch of this forked process has not connected yet")

    def _run(self) -> None:
        backoff = Backoff()
        while True:
            with self._changed:
                if self._stop.is_set():
                    return
                self._reopening, self._watch = False, self._open()
            began = time.monotonic()
            retry_after = 0.0
            try:
                self._consume()
            except Exception as error:
                retry_after = self._record_failure(error).retry_after
            if self._reopening:
                continue
            # A stream that breaks right after its snapshot must not be reopened at full speed.
            if time.monotonic() - began > 5:
                backoff.reset()
            self._stop.wait(max(backoff.next(2.0), retry_after))

    def _consume(self) -> None:
        """Follows one connection. It returns when the table is closed or reopens, or another replica is settled."""
        probed = -_PROBE_INTERVAL
        with contextlib.closing(self._watch.__iter__()) as events:
            for event in events:
                with self._changed:
                    if self._reopening:
                        return
                    changes = self._apply(event)
                    self._synced, self._error = True, None
                    self._changed.notify_all()
                self._after_event(event, changes)
                if not self._fleet.settled and time.monotonic() - probed >= _PROBE_INTERVAL:
                    if self._watch._prefer_settled():
                        return
                    probed = time.monotonic()

    def _record_failure(self, error: Exception) -> RegistryError:
        failure = error if isinstance(error, RegistryError) else Unavailable(repr(error))
        with self._changed:
            if self._error is None or self._error.code != failure.code:
                _log.warning("the watch is broken, and the table keeps its engines: %s", failure)
            self._error = failure
            self._changed.notify_all()
        self._after_event(None, [])
        return failure


class Table(_WatchedTable):
    """The engines that are not down. It starts watching at once, and no read touches the network.

    While the registry is away or unsettled, engines that only seem to be gone are kept. on_change is called on the
    watch's thread, in order, once the table shows the change. A forked child starts its own watch at its first read.
    """

    def __init__(
        self,
        client: Client,
        *,
        role: str | None = None,
        model: str | None = None,
        revision: str | None = None,
        labels: Mapping[str, str] | None = None,
        on_change: Callable[[Change], object] | None = None,
        silence: float = 12.0,
    ) -> None:
        self._on_change = on_change
        super().__init__(client, role, model, revision, labels, silence)

    def __enter__(self) -> "Table":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops watching. The table keeps its last contents."""
        self._close()

    def wait(self, condition: Callable[[], object] | None = None, timeout: float = 10.0) -> None:
        """Waits for the first snapshot, and until condition() is true.

        Raises a refusal of the watch at once. After timeout it raises Unavailable if the watch is not alive, and
        TimeoutError otherwise.
        """
        self._ensure_watching()
        with self._changed:
            if not self._changed.wait_for(lambda: self._condition_met(condition), timeout):
                raise self._timeout_error(timeout)

    def _after_event(self, event: Event | None, changes: list[Change]) -> None:
        if self._on_change is not None:
            for change in changes:
                try:
                    self._on_change(change)
                except Exception:
                    _log.exception("on_change failed for %s", change.engine.name)
