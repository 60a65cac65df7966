"""Turns a watch's events into a table. It mirrors Go's internal/fleet, and has no I/O and no locks.

An unsettled registry is not believed where lost leases or lost data could explain what it reports.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace

from .engine import Summary
from .errors import Down
from .replies import Event

_MAX_ENDED_BOOTS = 4096


@dataclass(frozen=True)
class Change:
    """A change to a table."""

    engine: Summary
    """A new or changed engine; or, with the state "down", a boot that has left the table."""
    previous: Summary | None
    """What the table held of the same boot."""


def may_be_data_loss(known: Summary, reported: Summary | None) -> bool:
    """Reports whether lost leases or data could explain this report, None for "absent", in place of the known boot."""
    if reported is None:
        return True
    if reported.boot_id != known.boot_id:
        return reported.generation < known.generation
    if ended_for_good(reported):
        return False
    return ended_for_good(known) or reported.generation < known.generation or reported.state in ("down", "incomplete")


def ended_for_good(boot: Summary | Down) -> bool:
    """Reports whether a boot is down and can never return. Only one whose leases expired may register again."""
    return (isinstance(boot, Down) or boot.state == "down") and boot.reason != "expired"


def end_of(held: Summary, reported: Summary | None) -> Summary | None:
    """Returns the held boot as down, or None if the registry's report leaves it alive."""
    if reported is None:
        return replace(held, state="down", reason="expired")
    if reported.boot_id != held.boot_id:
        return replace(held, state="down", reason="superseded", superseded_by=reported.boot_id)
    return reported if reported.state == "down" else None


class Fleet:
    def __init__(self) -> None:
        self.engines: dict[str, Summary] = {}
        self.settled = False
        # Each name's last ended boot, so that a lagging replica cannot bring it back.
        self.ended: OrderedDict[str, Summary] = OrderedDict()
        # Why each boot ended, by name and boot id, for readers that missed the event.
        self.reasons: OrderedDict[tuple[str, str], str] = OrderedDict()
        # The reports that wait until the registry settles. None stands for "absent".
        self._deferred: dict[str, Summary | None] = {}

    def apply(self, event: Event) -> list[Change]:
        if event.settled is not None:
            self.settled = event.settled
        reports: dict[str, Summary | None] = {}
        if event.kind == "snapshot":
            self._deferred.clear()
            reports = dict.fromkeys(self.engines)
        elif event.kind == "bookmark" and self.settled:
            reports = dict(self._deferred)
        for engine in event.engines:
            if event.kind != "down" or not self._knows_successor(engine):
                reports[engine.name] = engine
        return [change for name, reported in reports.items() for change in self._reconcile(name, reported)]

    def _knows_successor(self, down: Summary) -> bool:
        """Reports whether a later boot has been reported, which the end of this one must not remove."""
        live = self.engines.get(down.name)
        if live is not None and live.boot_id == down.superseded_by:
            return True
        last = self._deferred.get(down.name) or live
        return last is not None and last.boot_id != down.boot_id and last.generation > down.generation

    def known(self, name: str) -> Summary | None:
        """Returns a name's latest boot, live or ended."""
        return self.engines.get(name) or self.ended.get(name)

    def _reconcile(self, name: str, reported: Summary | None) -> list[Change]:
        held, known = self.engines.get(name), self.known(name)
        if known is not None and not self.settled and may_be_data_loss(known, reported):
            self._deferred[name] = reported
            return []
        self._deferred.pop(name, None)
        changes = []
        down = held and end_of(held, reported)
        if down:
            self._remember(down)
            changes.append(Change(down, self.engines.pop(name)))
            held = None
        if reported is not None and reported.state == "down":
            self._remember(reported)
        elif reported is not None and reported != held:
            self.engines[name] = reported
            self.ended.pop(name, None)
            changes.append(Change(reported, held))
        return changes

    def _remember(self, down: Summary) -> None:
        self.ended.pop(down.name, None)
        self.ended[down.name] = down
        self.reasons[down.name, down.boot_id] = down.reason
        for entries in (self.ended, self.reasons):
            if len(entries) > _MAX_ENDED_BOOTS:
                entries.popitem(last=False)
