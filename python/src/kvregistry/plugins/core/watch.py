"""Follows one worker's peers, and knows them by the keys that its connector uses.

This is the only place where a plug-in opens a watch.
"""

import functools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..._fleet import Change, ended_for_good
from ...client import Client
from ...engine import Replica, Summary, Worker
from ...peers import NeighbourCache

V = TypeVar("V")


@dataclass(frozen=True)
class Gone:
    """Tells a connector to forget what it holds under a key."""

    key: str
    why: str
    engine: Summary
    for_good: bool
    """False if the peer may be alive: its lease has expired, it has registered other memory, or two share the key."""


@dataclass(frozen=True)
class Target:
    """The boot that a key names."""

    engine: Summary
    dp: int | None
    """None where the key stands for all DP ranks, as a bootstrap address does."""
    claim: object = field(default_factory=object)
    """The same object until the key is reported as gone."""


@dataclass(frozen=True)
class _End:
    engine_name: str
    why: str
    at: float = field(default_factory=time.monotonic)


def address(host: str, port: int) -> str:
    """Returns the key of a host and a port. An IPv6 host gets brackets."""
    host = host.strip("[]").lower()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class PeerWatch:
    """Maps keys to live boots, and remembers the last keys whose boots have ended. No method uses the network.

    From table.start() on, it follows the neighbours, and the engines that its cache has looked up.
    A key that two live engines declare names neither, since the registry cannot tell which of them has it.

    on_gone is called when a key stops naming the boot and memory that it named, before the key names another.
    on_change is called with each engine that has changed. Both run with no lock held, except the one that keeps
    them in order.
    """

    def __init__(
        self,
        client: Client,
        by: str,
        on_gone: Callable[[Gone], object],
        on_change: Callable[[Summary], object],
        remember: int = 4096,
    ) -> None:
        self._by = by
        self._on_gone = on_gone
        self._on_change = on_change
        self._remember = remember
        self._writing = threading.RLock()
        self._claims: dict[str, tuple[Target, ...]] = {}  # one for each live engine that declares the key
        self._keys: dict[str, set[str]] = {}  # by the engine's name
        self._ended: OrderedDict[str, _End] = OrderedDict()
        self._expired: OrderedDict[str, tuple[Summary, set[str]]] = OrderedDict()
        self._shown: dict[str, Summary] = {}  # the table, as of the last change that was handled
        self.cache = NeighbourCache(client, on_change=self._changed)
        self.table = self.cache.table

    def close(self) -> None:
        self.cache.close()

    def find(self, key: str) -> Target | None:
        claims = self._claims.get(key, ())
        return claims[0] if len(claims) == 1 else None

    def targets(self) -> dict[str, Target]:
        return {key: claims[0] for key, claims in self._claims.copy().items() if len(claims) == 1}

    def ended(self, key: str, within: float = math.inf) -> str | None:
        """Says how the boot of a key ended for good in the last so many seconds, unless another has the key now."""
        end = self._ended.get(key)
        return None if end is None or key in self._claims or time.monotonic() - end.at > within else end.why

    def keys(self, engine: Summary, workers: Iterable[Worker] = ()) -> dict[str, int | None]:
        """Returns the keys of an engine's summary and of the given workers, each with its DP rank."""
        if self._by == "bootstrap":
            return {address(engine.bootstrap.host, engine.bootstrap.port): None} if engine.bootstrap else {}
        ranks: list[tuple[Replica | Worker, int]] = [(replica, replica.dp) for replica in engine.replicas]
        ranks += [(worker, worker.rank.dp) for worker in workers]
        if self._by == "engine_id":
            return {rank.engine_id: dp for rank, dp in ranks if rank.engine_id}
        return {address(rank.host, rank.ports[self._by]): dp for rank, dp in ranks if self._by in rank.ports}

    def learn(self, engine: Summary, workers: Iterable[Worker]) -> None:
        """Adds the keys of workers that the cache has given, which a summary does not show."""
        keys = self.keys(engine, workers)
        if not keys.keys() <= self._keys.get(engine.name, set()):
            self.cache.after_changes(functools.partial(self._learn, engine, keys))

    def _learn(self, engine: Summary, keys: dict[str, int | None]) -> None:
        with self._writing:
            shown = self._shown.get(engine.name)
            if shown and (shown.boot_id, shown.version) == (engine.boot_id, engine.version):
                self._claim(shown, keys)
                return
            reason = self.table.end_reason(engine)
            ended = engine if reason == "version_changed" else replace(engine, state="down", reason=reason)
            self._report(ended, reason, keys.keys() - self._claims.keys() - self._ended.keys())

    def note_ended(self, key: str, name: str, why: str) -> None:
        with self._writing:
            self._put_bounded(self._ended, key, _End(name, why))

    def _changed(self, change: Change) -> None:
        engine = change.engine
        with self._writing:
            if engine.state == "down":
                self._shown.pop(engine.name, None)
                keys = self._release(engine, engine.reason)
                if not ended_for_good(engine):
                    self._put_bounded(self._expired, engine.name, (engine, keys))
            else:
                self._shown[engine.name] = engine
                self._update(engine)
        self._on_change(engine)

    def _update(self, engine: Summary) -> None:
        # The table forgets an expired boot, and so does not report that it was replaced.
        earlier, keys = self._expired.pop(engine.name, (engine, set()))
        if earlier.boot_id != engine.boot_id:
            self._report(replace(earlier, reason="superseded"), "superseded", keys - self._claims.keys())
        held = {key: self._claim_of(key, engine.name) for key in self._keys.get(engine.name, ())}
        # An incomplete engine has no version to compare.
        if engine.state != "incomplete":
            if any(target.engine.version != engine.version for target in held.values()):
                self._release(engine, "version_changed")
                held = {}
            self._claim(engine, {key: target.dp for key, target in held.items()} | self.keys(engine))
        if engine.workerless and self._by != "bootstrap":
            # It does not show its keys, which may well be its predecessor's.
            for key in [key for key, end in self._ended.items() if end.engine_name == engine.name]:
                del self._ended[key]

    def _claim_of(self, key: str, name: str) -> Target:
        return next(claim for claim in self._claims[key] if claim.engine.name == name)

    def _rivals(self, key: str, name: str) -> list[Target]:
        return [claim for claim in self._claims.get(key, ()) if claim.engine.name != name]

    def _claim(self, engine: Summary, keys: dict[str, int | None]) -> None:
        own_keys = self._keys.setdefault(engine.name, set())
        for key, dp in keys.items():
            is_new, rivals = key not in own_keys, self._rivals(key, engine.name)
            target = Target(engine, dp) if is_new else replace(self._claim_of(key, engine.name), engine=engine)
            self._claims[key] = (*rivals, target)
            own_keys.add(key)
            self._ended.pop(key, None)
            for rival in rivals if is_new else ():  # It may have died unreported.
                self._on_gone(Gone(key, f"{engine.name} declares it too", rival.engine, for_good=False))

    def _release(self, engine: Summary, reason: str) -> set[str]:
        keys = self._keys.pop(engine.name, set())
        for key in keys:
            rivals = tuple(Target(rival.engine, rival.dp) for rival in self._rivals(key, engine.name))
            if rivals:
                self._claims[key] = rivals
            else:
                del self._claims[key]
        self._report(engine, reason, keys)
        return keys

    def _report(self, engine: Summary, reason: str, keys: set[str]) -> None:
        why = describe_end(engine, reason)
        # An engine whose lease has expired may be alive, and have the key.
        elsewhere = set().union(*(held for _, held in self._expired.values()))
        dead = keys - self._claims.keys() - elsewhere if ended_for_good(engine) else set()
        for key in dead:
            self.note_ended(key, engine.name, why)
        for key in sorted(keys):
            self._on_gone(Gone(key, why, engine, for_good=key in dead))

    def _put_bounded(self, entries: OrderedDict[str, V], key: str, value: V) -> None:
        entries[key] = value
        if len(entries) > self._remember:
            entries.popitem(last=False)


def describe_end(engine: Summary, reason: str) -> str:
    return f"{reason}: boot {engine.boot_id} of {engine.name}"
