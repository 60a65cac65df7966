"""The real llm-d and Envoy before stand-in engines."""

import contextlib

import pytest
from llmd import LlmD, Scenarios
from stand_in import BODY, Load, StandIn

from ports import free_port


def start(fleet, name):
    port, role = free_port(), {"p": "prefill", "d": "decode"}[name[0]]
    flags = ["--label", fleet.sidecar_for(port)] if role == "decode" else []
    options = {"Role": role, "Connector": "nixl", "Revision": name[1]}
    return fleet.own(StandIn(fleet, f"{name}-{port}", [options, *flags], port, {}))


class TestStandIns(Scenarios):
    requests, body, answer = 40, BODY, "decode"
    start, served = staticmethod(start), staticmethod(StandIn.served)

    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        with LlmD(tmp_path_factory.mktemp("llm-d")) as fleet:
            yield fleet.start()


def engines_of(revision):
    return [f"{role}{revision}{number}" for number in range(4) for role in "pd"]


def roll_out_and_back(fleet):
    """Replaces each of four prefills and four decoders with one of another revision, in turn, and then the reverse."""

    def answers():
        with contextlib.suppress(OSError):
            return fleet.ask(BODY)

    fleet.engines |= {name: start(fleet, name) for name in engines_of("A")}
    fleet.await_fed(" ".join(engines_of("A")))
    fleet.envoy.eventually(answers)
    with Load(fleet.ask) as load:
        for before, after in ("AB", "BA"):
            for old, new in zip(engines_of(before), engines_of(after), strict=True):
                leaving = fleet.engines.pop(old)
                leaving.process.terminate()
                leaving.wait()
                fleet.engines[new] = start(fleet, new)
                fleet.engines[new].await_state("ready")
            fleet.await_fed(" ".join(engines_of(after)))
    return load


@pytest.mark.parametrize("pairing", ["hold", "label"])
def test_a_rollout_and_its_way_back_fail_no_request(tmp_path, pairing):
    with LlmD(tmp_path) as fleet:
        assert roll_out_and_back(fleet.start("--pairing", pairing)).failures == []


def test_without_pairing_a_rollout_makes_wrong_pairs(tmp_path):
    """This is the control: it shows that the stand-ins see a wrong pair."""
    with LlmD(tmp_path) as fleet:
        load = roll_out_and_back(fleet.start("--pairing", "warn"))
    assert any("a wrong pair" in failure for failure in load.failures)
