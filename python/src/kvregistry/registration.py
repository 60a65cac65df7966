"""A process's lease and workers, kept registered in the background."""

import copy
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType

from . import _fork
from ._backoff import Backoff
from ._checks import check_name, resolve_boot_id
from ._renewals import interval
from .client import Client
from .engine import Cordon, Drain, Spec, Summary, Worker
from .errors import (
    Down,
    Invalid,
    LeaseNotFound,
    RankConflict,
    RateLimited,
    RegistryError,
    StoreFull,
    Superseded,
    TooLarge,
    Unavailable,
)
from .replies import Renewed

_log = logging.getLogger("kvregistry")

_TRANSIENT = (Unavailable, RateLimited, StoreFull, RankConflict)


@dataclass(frozen=True)
class _Declaration:
    workers: tuple[Worker, ...]
    ready: bool
    seq: int


class Registration:
    """Publishes some workers of one boot, and keeps them published until close().

    One thread renews and another publishes, so that a slow upload does not cost the lease. A lost lease is published
    again under the same boot. Only a successor, an eviction or a sibling's crash ends it: then on_end is called once,
    on a background thread, and what becomes of the process is the caller's choice.

    All processes of a boot must give one boot_id, which defaults to KVREGISTRY_BOOT_ID and else to a new UUID.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        spec: Spec,
        workers: Iterable[Worker] = (),
        *,
        boot_id: str | None = None,
        ttl: int = 10,
        ready: bool = True,
        start_wait: float = 5.0,
        on_end: Callable[[RegistryError], object] | None = None,
    ) -> None:
        if ttl not in range(2, 301):
            raise Invalid(f"ttl is {ttl!r}: want a whole number of seconds from 2 to 300")
        self.name = check_name("name", name)
        self.boot_id = resolve_boot_id(boot_id)
        self._client = client
        self._spec = copy.deepcopy(spec)
        self._lease = str(uuid.uuid4())
        self._ttl = int(ttl)
        self._start_wait = start_wait
        self._on_end = on_end
        self._born = time.monotonic()

        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._wanted = _Declaration(_snapshot(workers), ready, 1)
        self._accepted: _Declaration | None = None
        self._lost = False
        self._engine: Summary | None = None
        # As last heard. They are sent back, so that the boot stays out of routing if etcd loses its data.
        self._drain: Drain | None = None
        self._cordon: Cordon | None = None
        self._error: RegistryError | None = None
        self._refused_update: RegistryError | None = None
        self._ended = False
        self._closed = False
        self._in_forked_child = False
        self._renewals = client.renewals(self._lease, lambda: self._ttl, lambda: partial(self._renewed, self._accepted))
        _fork.track(self)

    @property
    def engine(self) -> Summary | None:
        """The engine as of the last publication."""
        return self._engine

    @property
    def error(self) -> RegistryError | None:
        """Why the registry may not hold what was last declared; None while all is well."""
        return self._error or self._refused_update

    @property
    def ended(self) -> bool:
        """Whether the registry has refused this boot for good."""
        return self._ended

    def __enter__(self) -> "Registration":
        """Starts, and waits start_wait seconds. A refusal raises; an absent registry only logs."""
        self.start()
        try:
            self.wait(self._start_wait)
        except _TRANSIENT as error:
            _log.warning("%s is not registered yet, and keeps trying: %s", self.name, error)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code not in (None, 0))
        self.close(crashed=failed)

    def start(self) -> "Registration":
        """Starts publishing in the background, and returns at once."""
        with self._changed:
            self._check_usable()
            if not self._threads:
                for job, target in (("publish", self._keep_published), ("renew", self._keep_renewed)):
                    thread = threading.Thread(target=target, name=f"kvregistry-{job}", daemon=True)
                    thread.start()
                    self._threads.append(thread)
        return self

    def update(self, *, workers: Iterable[Worker] | None = None, ready: bool | None = None) -> None:
        """Replaces the workers or the readiness, and returns at once. wait() tells the outcome."""
        given = None if workers is None else _snapshot(workers)
        with self._changed:
            self._check_usable()
            old = self._wanted
            self._wanted = _Declaration(
                old.workers if given is None else given, old.ready if ready is None else ready, old.seq + 1
            )
            self._refused_update = None
            if isinstance(self._error, Invalid | TooLarge):
                self._error = None
            self._changed.notify_all()

    def wait(self, timeout: float = 10.0) -> Summary:
        """Waits until the registry has accepted the last declaration.

        Raises a refusal as soon as it comes, and after timeout the last transient error, or Unavailable.
        """

        def refused() -> bool:
            return self.error is not None and not isinstance(self.error, _TRANSIENT)

        self.start()
        with self._changed:
            self._changed.wait_for(lambda: self._closed or refused() or not self._needs_publishing(), timeout)
            self._check_usable()
            if self._engine is not None and not refused() and not self._needs_publishing():
                return self._engine
            raise copy.copy(self.error or Unavailable(f"no answer in {timeout:g} s"))

    def close(self, *, crashed: bool = False, timeout: float = 2.0) -> None:
        """Releases the workers; crashed also ends the boot for its other processes.

        It waits timeout seconds for a publication under way, and as long for each server. It never raises: a lease
        that cannot be released lapses. In a forked child it does nothing.
        """
        with self._changed:
            if self._closed or self._in_forked_child:
                return
            self._closed = True
            self._stop.set()
            self._renewals.stop()
            self._changed.notify_all()
        if not self._threads:
            return
        publisher, renewer = self._threads
        # A publication that lands after the release would hold the ranks for another TTL.
        _join(publisher, timeout)
        try:
            self._client.release(self._lease, "crashed" if crashed else "stopped", timeout=timeout)
        except RegistryError as error:
            _log.warning("%s could not release its lease, which lapses within %d s: %s", self.name, self._ttl, error)
        _join(renewer, 0.1)

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._in_forked_child = True

    def _check_usable(self) -> None:
        if self._in_forked_child:
            raise RuntimeError(f"the registration of {self.name} belongs to the parent process; make a new one")
        if self._closed:
            raise RuntimeError(f"the registration of {self.name} is closed")

    def _needs_publishing(self) -> bool:
        return self._lost or self._accepted is not self._wanted

    def _keep_published(self) -> None:
        backoff = Backoff()
        timeout_factor = 1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stop.is_set() or self._needs_publishing())
                if self._stop.is_set():
                    return
                wanted = self._wanted
            try:
                self._publish(wanted, timeout_factor)
            except (Superseded, Down) as error:
                self._end(error)
            except Exception as error:
                failure = self._refuse(wanted, error) if isinstance(error, Invalid | TooLarge) else self._fail(error)
                # An upload that needs longer than the timeout must get through in the end.
                timeout_factor = min(timeout_factor * 2, 8) if isinstance(failure, Unavailable) else 1
                self._stop.wait(max(backoff.next(interval(self._ttl)), failure.retry_after))
            else:
                backoff.reset()
                timeout_factor = 1

    def _publish(self, wanted: _Declaration, timeout_factor: int) -> None:
        reply = self._client.register(
            self.name,
            self._spec,
            wanted.workers,
            boot_id=self.boot_id,
            lease=self._lease,
            ttl=self._ttl,
            ready=wanted.ready,
            generation=self._engine.generation if self._engine else 0,
            seq=wanted.seq,
            age_ms=max(int((time.monotonic() - self._born) * 1000), 1),
            drain=self._drain,
            cordon=self._cordon,
            timeout=self._client.timeout * timeout_factor,
        )
        with self._changed:
            if self._error or self._lost:
                _log.info("%s is registered, as boot %s", self.name, self.boot_id)
            self._accepted, self._engine, self._ttl = wanted, reply.engine, reply.ttl_seconds
            self._drain, self._cordon = reply.engine.drain, reply.engine.cordon
            self._lost, self._error = False, None
            self._changed.notify_all()

    def _refuse(self, refused: _Declaration, error: RegistryError) -> RegistryError:
        # All under one lock, so that an update() never inherits the refusal of an earlier one.
        with self._changed:
            if self._wanted.workers is refused.workers:
                self._fail(error)
                self._revert(refused, error)
            else:
                _log.warning("an update of %s was refused, and has been replaced since: %s", self.name, error)
        return error

    def _revert(self, refused: _Declaration, error: RegistryError) -> None:
        """Goes back to the last accepted workers, so that one bad update does not block all that follow."""
        if self._accepted and refused.workers is not self._accepted.workers:
            self._wanted = replace(self._wanted, workers=self._accepted.workers, seq=self._wanted.seq + 1)
            self._refused_update = error

    def _keep_renewed(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stop.is_set() or self._accepted is not None)
        self._renewals.run()

    def _renewed(self, accepted: _Declaration | None, outcome: Renewed | Exception) -> None:
        """Acts on the answer to a renewal that was sent when the registry had accepted that declaration."""
        if not isinstance(outcome, Renewed | LeaseNotFound):
            self._fail(outcome)
            return
        with self._changed:
            if self._stop.is_set() or self._needs_publishing() or accepted is None or accepted is not self._accepted:
                return
            if isinstance(outcome, Renewed) and outcome.seq == accepted.seq:
                self._error, self._drain, self._cordon = None, outcome.drain, outcome.cordon
            else:
                _log.warning("the registry has lost the lease or the last update of %s; publishing again", self.name)
                self._lost = True
            self._changed.notify_all()

    def _fail(self, error: Exception) -> RegistryError:
        # Whatever went wrong, such as a process out of threads or memory, the loops must go on.
        failure = error if isinstance(error, RegistryError) else Unavailable(repr(error))
        with self._changed:
            if not self._stop.is_set():
                if self._error is None or self._error.code != failure.code:
                    _log.warning("registering %s: %s", self.name, failure)
                self._error = failure
                self._changed.notify_all()
        return failure

    def _end(self, error: RegistryError) -> None:
        with self._changed:
            if self._closed:
                return
            self._error, self._ended = error, True
            self._stop.set()
            self._renewals.stop()
            self._changed.notify_all()
        _log.error("boot %s of %s is over, and will not be registered again: %s", self.boot_id, self.name, error)
        if self._on_end is not None:
            try:
                self._on_end(error)
            except Exception:
                _log.exception("on_end of %s failed", self.name)


def _snapshot(workers: Iterable[Worker]) -> tuple[Worker, ...]:
    """Copies what the caller might change while a thread encodes it."""
    return tuple(
        replace(w, ports=dict(w.ports), kv_base_addrs=tuple(w.kv_base_addrs), block_lens=tuple(w.block_lens))
        for w in workers
    )


def _join(thread: threading.Thread, timeout: float) -> None:
    if thread is not threading.current_thread():
        thread.join(timeout)
