"""The rule by which a table doubts an unsettled registry, on scripted events."""

from dataclasses import replace

import pytest

import kvregistry as k
from kvregistry._fleet import Fleet

A = k.Summary(role="prefill", model=k.Model("m"), name="p", boot_id="a", generation=5, version="1", state="ready")
OLDER, NEWER = replace(A, boot_id="older", generation=4), replace(A, boot_id="newer", generation=6)


def down(engine, reason):
    return replace(engine, state="down", reason=reason)


def told(changes):
    return [(c.engine.boot_id, c.engine.reason or c.engine.state) for c in changes]


def holding(engine, settled):
    fleet = Fleet()
    fleet.apply(k.Event(kind="snapshot", engines=(engine,), settled=settled))
    return fleet


def say(fleet, how, engine):
    if how == "snapshot" or engine is None:
        return fleet.apply(k.Event(kind="snapshot", engines=(engine,) if engine else (), settled=fleet.settled))
    return fleet.apply(k.Event(kind="down" if engine.state == "down" else "engine", engines=(engine,)))


def settle(fleet):
    return fleet.apply(k.Event(kind="bookmark", settled=True))


@pytest.mark.parametrize("how", ["snapshot", "event"])
@pytest.mark.parametrize(
    ("said", "doubted", "outcome"),
    [
        (None, True, [("a", "expired")]),
        (down(A, "expired"), True, [("a", "expired")]),
        (replace(A, state="incomplete"), True, [("a", "incomplete")]),
        (OLDER, True, [("a", "superseded"), ("older", "ready")]),
        (A, False, []),
        (replace(A, state="draining"), False, [("a", "draining")]),
        (replace(A, version="2"), False, [("a", "ready")]),
        (down(A, "stopped"), False, [("a", "stopped")]),
        (down(A, "crashed"), False, [("a", "crashed")]),
        (down(A, "evicted"), False, [("a", "evicted")]),
        (down(replace(A, generation=4), "evicted"), False, [("a", "evicted")]),
        (NEWER, False, [("a", "superseded"), ("newer", "ready")]),
        (replace(NEWER, state="incomplete"), False, [("a", "superseded"), ("newer", "incomplete")]),
        (down(NEWER, "expired"), False, [("a", "superseded")]),
    ],
)
def test_what_an_outage_could_explain_waits_until_settled(how, said, doubted, outcome):
    assert told(say(holding(A, settled=True), how, said)) == outcome
    fleet = holding(A, settled=False)
    assert told(say(fleet, how, said)) == ([] if doubted else outcome)
    assert fleet.apply(k.Event(kind="bookmark", settled=False)) == []
    assert told(settle(fleet)) == (outcome if doubted else [])
    assert settle(fleet) == []


def test_an_engine_that_returns_before_settling_causes_no_change():
    fleet = holding(A, settled=False)
    for said in (None, OLDER, down(OLDER, "superseded"), replace(A, state="incomplete"), A):
        assert say(fleet, "event", said) == []
    assert (settle(fleet), fleet.engines) == ([], {"p": A})


def test_a_late_down_leaves_the_successor():
    fleet = holding(NEWER, settled=True)
    assert (say(fleet, "event", down(A, "superseded")), fleet.engines) == ([], {"p": NEWER})


def test_a_second_down_is_not_reported_again():
    fleet = holding(A, settled=True)
    assert told(say(fleet, "event", down(A, "expired"))) == [("a", "expired")]
    assert say(fleet, "event", down(A, "evicted")) == []


@pytest.mark.parametrize(
    ("reason", "said", "believed"),
    [("evicted", A, False), ("expired", A, True), ("expired", OLDER, False), ("evicted", NEWER, True)],
)
def test_an_unsettled_replica_cannot_bring_an_ended_boot_back(reason, said, believed):
    fleet = holding(A, settled=False)
    settle(fleet)
    say(fleet, "event", down(A, reason))
    changes = fleet.apply(k.Event(kind="snapshot", engines=(said,), settled=False))
    assert bool(changes) == believed
    assert told(changes + settle(fleet)) == [(said.boot_id, "ready")]


def test_the_memory_of_ended_boots_is_bounded():
    fleet = holding(A, settled=True)
    for count in range(5000):
        say(fleet, "event", down(replace(A, name=f"p{count}"), "stopped"))
    assert (len(fleet.ended), len(fleet.reasons)) == (4096, 4096)
