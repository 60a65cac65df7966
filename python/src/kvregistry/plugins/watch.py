"""Follows one worker's peers, and knows them by the keys that its connector uses.

This is the only place where a plug-in opens a watch.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from .._choice import Neighbours
from .._fleet import Change, ended_for_good
from ..client import Client
from ..engine import Replica, Summary, Worker
from ..peers import Drop, PeerCache

V = TypeVar("V")


@dataclass(frozen=True)
class Gone:
    """Tells a connector to forget what it holds under a key."""

    key: str
    why: str
    engine: Summary
    for_good: bool
    """False if the peer may be alive: its lease has expired, or it has registered other memory."""


@dataclass(frozen=True)
class Target:
    """The boot that a key names."""

    engine: Summary
    dp: int | None
    """None where the key stands for all DP ranks, as a bootstrap address does."""
    claim: object = field(default_factory=object)
    """The same object until the key is reported as gone."""


def address(host: str, port: int) -> str:
    """Returns the key of a host and a port. An IPv6 host gets brackets."""
    host = host.strip("[]").lower()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class PeerWatch:
    """Maps keys to live boots, and remembers the last keys whose boots have ended. No method uses the network.

    It follows the neighbours, the engines that its cache has looked up, and those given to table.follow().

    on_gone is called when a key stops naming the boot and memory that it named, before the key names another.
    on_change is called after each change. Both run with no lock held, except the one that keeps them in order.
    """

    def __init__(
        self,
        client: Client,
        by: str,
        neighbours: Neighbours,
        on_gone: Callable[[Gone], object],
        on_change: Callable[[], object],
        remember: int = 4096,
    ) -> None:
        self._by = by
        self._most = neighbours.count
        self.sees_all = True
        """False once the namespace may have peers that the watch leaves out."""
        self._on_gone = on_gone
        self._on_change = on_change
        self._remember = remember
        self._writing = threading.RLock()
        self._targets: dict[str, Target] = {}
        self._keys: dict[str, set[str]] = {}  # by the engine's name
        self._ended: OrderedDict[str, tuple[str, str]] = OrderedDict()  # the engine's name, and why
        self._expired: OrderedDict[str, tuple[Summary, set[str]]] = OrderedDict()
        with self._writing:  # keeps the watch's thread out until cache is set
            self.cache = PeerCache(client, on_drop=self._dropped, on_change=self._changed, _neighbours=neighbours)
            self.table = self.cache._table

    def close(self) -> None:
        self.cache.close()

    def find(self, key: str) -> Target | None:
        return self._targets.get(key)

    def targets(self) -> dict[str, Target]:
        return self._targets.copy()

    def ended(self, key: str) -> str | None:
        """Says how the boot of a key ended for good, unless another has the key now."""
        return None if key in self._targets else self._ended.get(key, ("", None))[1]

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
        """Adds the keys of workers that a summary does not show, if theirs is still the watched boot."""
        keys = self.keys(engine, workers)
        if keys.keys() <= self._targets.keys():
            return
        with self._writing:
            watched = self.table.get(engine.name)
            if watched and (watched.boot_id, watched.version) == (engine.boot_id, engine.version):
                self._claim(watched, keys)

    def note_ended(self, key: str, name: str, why: str) -> None:
        with self._writing:
            self._put_bounded(self._ended, key, (name, why))

    def _changed(self, change: Change) -> None:
        engine = change.engine
        with self._writing:
            self.sees_all &= len(self.table._fleet.engines) + (engine.state == "down") < self._most
            if engine.state == "down":
                keys = self._release(engine, engine.reason)
                if not ended_for_good(engine):
                    self._put_bounded(self._expired, engine.name, (engine, keys))
            else:
                self._update(engine)
        self._on_change()

    def _dropped(self, drop: Drop) -> None:
        """Reports the keys that a lookup handed out before the watch showed their boot. No change tells of those."""
        engine, reason = drop.engine, drop.reason
        if reason == "cache_full":
            return
        if reason != "version_changed":
            engine = replace(engine, state="down", reason=reason)
        with self._writing:
            self._report(engine, reason, self.keys(engine, drop.workers).keys() - self._targets.keys())

    def _update(self, engine: Summary) -> None:
        # The table forgets an expired boot, and so does not report that it was replaced.
        earlier, keys = self._expired.pop(engine.name, (engine, set()))
        if earlier.boot_id != engine.boot_id:
            self._report(replace(earlier, reason="superseded"), "superseded", keys - self._targets.keys())
        held = {key: self._targets[key] for key in self._keys.get(engine.name, ())}
        # An incomplete engine has no version to compare.
        if engine.state != "incomplete":
            if any(target.engine.version != engine.version for target in held.values()):
                self._release(engine, "version_changed")
                held = {}
            self._claim(engine, {key: target.dp for key, target in held.items()} | self.keys(engine))
        if engine.workerless and self._by != "bootstrap":
            # It does not show its keys, which may well be its predecessor's.
            for key in [key for key, (name, _) in self._ended.items() if name == engine.name]:
                del self._ended[key]

    def _claim(self, engine: Summary, keys: dict[str, int | None]) -> None:
        for key, dp in keys.items():
            target = self._targets.get(key) or Target(engine, dp)
            rival = target.engine
            if rival.name != engine.name:
                if rival.generation >= engine.generation:
                    continue
                self._keys[rival.name].discard(key)
                self._on_gone(Gone(key, f"{engine.name} has taken it from {rival.name}", rival, for_good=False))
                target = Target(engine, dp)
            self._targets[key] = replace(target, engine=engine)
            self._keys.setdefault(engine.name, set()).add(key)
            self._ended.pop(key, None)

    def _release(self, engine: Summary, reason: str) -> set[str]:
        keys = self._keys.pop(engine.name, set())
        for key in keys:
            del self._targets[key]
        self._report(engine, reason, keys)
        return keys

    def _report(self, engine: Summary, reason: str, keys: set[str]) -> None:
        why, for_good = describe_end(engine, reason), ended_for_good(engine)
        for key in keys if for_good else ():
            self.note_ended(key, engine.name, why)
        for key in sorted(keys):
            self._on_gone(Gone(key, why, engine, for_good))

    def _put_bounded(self, entries: OrderedDict[str, V], key: str, value: V) -> None:
        entries[key] = value
        if len(entries) > self._remember:
            entries.popitem(last=False)


def describe_end(engine: Summary, reason: str) -> str:
    return f"{reason}: boot {engine.boot_id} of {engine.name}"
