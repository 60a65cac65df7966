"""What a table believes after each event of a watch."""

import pytest

import kvregistry as k
from kvregistry._fleet import Fleet
from kvregistry._wire import decode
from watch_vectors import watch_cases

CASES = watch_cases()


@pytest.mark.parametrize("name", CASES)
def test_watch_vectors(name):
    fleet = Fleet()
    for step in CASES[name]:
        engines, changes, table = (decode(tuple[k.Summary, ...], step[key]) for key in ("engines", "changes", "table"))
        announced = fleet.apply(k.Event(kind=step["event"], engines=engines, settled=step.get("settled")))
        assert sorted((change.engine for change in announced), key=lambda e: e.name) == list(changes), step
        assert fleet.engines == {engine.name: engine for engine in table}, step


def test_the_memory_of_ended_boots_is_bounded():
    fleet = Fleet()
    for count in range(5000):
        down = k.Summary(role="both", model=k.Model("m"), name=f"p{count}", boot_id="a", state="down", reason="stopped")
        fleet.apply(k.Event(kind="down", engines=(down,)))
    assert (len(fleet.ended), len(fleet.reasons)) == (4096, 4096)
