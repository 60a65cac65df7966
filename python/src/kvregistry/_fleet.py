"""Turns a watch's events into a table, doubting the registry while it is unsettled. No I/O and no locks."""

from collections import OrderedDict
from dataclasses import dataclass, replace

from .engine import Summary
from .replies import Event

_REMEMBERED_ENDS = 4096


@dataclass(frozen=True)
class Change:
    """A change to a table."""

    engine: Summary
    """A new or changed engine; or, with the state "down", a boot that has left the table."""
    previous: Summary | None
    """What the table held of the same boot."""


def doubtful(known: Summary, said: Summary | None) -> bool:
    """Reports whether a registry might say this, None for "absent", only because it has lost leases or data."""
    if said is None:
        return True
    if said.boot_id != known.boot_id:
        return said.generation < known.generation
    if final(said):
        return False
    return final(known) or said.generation < known.generation or said.state in ("down", "incomplete")


def final(engine: Summary) -> bool:
    return engine.state == "down" and engine.reason != "expired"


def ending(held: Summary, said: Summary | None) -> Summary | None:
    """Returns the held boot as down, if what the registry says of its name means that."""
    if said is None:
        return replace(held, state="down", reason="expired")
    if said.boot_id != held.boot_id:
        return replace(held, state="down", reason="superseded", superseded_by=said.boot_id)
    return said if said.state == "down" else None


class Fleet:
    def __init__(self) -> None:
        self.engines: dict[str, Summary] = {}
        self.settled = False
        # The latest ends: by name, so that a replica that is behind cannot bring a dead boot back,
        # and their reasons by name and boot id, for readers that fall behind.
        self.ended: OrderedDict[str, Summary] = OrderedDict()
        self.reasons: OrderedDict[tuple[str, str], str] = OrderedDict()
        # The registry's last word on each name that is kept against it; None for "absent".
        self._doubted: dict[str, Summary | None] = {}

    def apply(self, event: Event) -> list[Change]:
        if event.settled is not None:
            self.settled = event.settled
        said: dict[str, Summary | None] = {}
        if event.kind == "snapshot":
            self._doubted.clear()
            said = dict.fromkeys(self.engines)
        elif event.kind == "bookmark" and self.settled:
            said = dict(self._doubted)
        for engine in event.engines:
            if event.kind != "down" or not self._late(engine):
                said[engine.name] = engine
        return [change for name, word in said.items() for change in self._reconcile(name, word)]

    def _late(self, down: Summary) -> bool:
        """Reports whether the registry has already told of a later boot than this one."""
        last = self._doubted.get(down.name, self.engines.get(down.name))
        return last is not None and last.boot_id != down.boot_id and last.generation > down.generation

    def known(self, name: str) -> Summary | None:
        """Returns a name's latest boot, live or ended."""
        return self.engines.get(name) or self.ended.get(name)

    def _reconcile(self, name: str, said: Summary | None) -> list[Change]:
        held, known = self.engines.get(name), self.known(name)
        if known is not None and not self.settled and doubtful(known, said):
            self._doubted[name] = said
            return []
        self._doubted.pop(name, None)
        changes = []
        if held is not None and (down := ending(held, said)):
            self._remember(down)
            changes.append(Change(down, self.engines.pop(name)))
            held = None
        if said is not None and said.state == "down":
            self._remember(said)
        elif said is not None and said != held:
            self.engines[name] = said
            self.ended.pop(name, None)
            changes.append(Change(said, held))
        return changes

    def _remember(self, down: Summary) -> None:
        self.ended.pop(down.name, None)
        self.ended[down.name] = down
        self.reasons[down.name, down.boot_id] = down.reason
        for memory in (self.ended, self.reasons):
            if len(memory) > _REMEMBERED_ENDS:
                memory.popitem(last=False)
