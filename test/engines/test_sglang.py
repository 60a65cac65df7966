"""The documented SGLang recipe, with Mooncake over TCP, behind sglang-router. The tests share engines, in order."""

import json
from pathlib import Path

import pytest
from fleet import Fleet, send
from model import MODEL
from serving import START_PATIENCE, complete, free_port, question

from registry_process import ROOT

PYTHON = ROOT / "python" / ".venv-sglang" / "bin" / "python"
ADMIN_KEY = "open-sesame"
CPU_ENV = {
    "PYTHONPATH": str(Path(__file__).parent / "stand_ins"),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
}
CPU_FLAGS = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    *("--grammar-backend", "none", "--disable-overlap-schedule", "--sleep-on-idle"),
    *("--max-total-tokens", "2048", "--context-length", "1024", "--max-running-requests", "2"),
]


def start(fleet, label, role, page_size, *flags):
    command = [PYTHON, "-m", "sglang.launch_server", "--model-path", MODEL, "--disaggregation-mode", role]
    command += ["--page-size", str(page_size), *CPU_FLAGS, *flags]
    if role == "decode":
        command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    return fleet.engine(label, command, CPU_ENV)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("sglang")) as fleet:
        fleet.start("sglang-router", ["python", "-m", "sglang_router.launch_router", "--pd-disaggregation"])
        fleet.prefill = start(fleet, "prefill", "prefill", 32)
        fleet.decode = start(fleet, "decode", "decode", 32)
        switchable = ["--enable-pd-role-switch", "--admin-api-key", ADMIN_KEY]
        switchable += ["--disaggregation-bootstrap-port", str(free_port())]
        fleet.misfit = start(fleet, "misfit", "decode", 64, *switchable)
        for engine in (fleet.prefill, fleet.decode, fleet.misfit):
            engine.await_state("ready", timeout=START_PATIENCE)
        yield fleet


def test_engines_are_starting_and_then_ready_with_what_the_agent_learned(fleet):
    for engine, role in ((fleet.prefill, "prefill"), (fleet.decode, "decode")):
        first, ready = engine.seen()[0], engine.summary()
        assert (first.reason, first.boot_id) == ("starting", ready.boot_id)
        assert (ready.role, ready.connector, ready.warnings) == (role, "sglang", ())
        assert (ready.model.name, ready.model.layers, ready.model.kv_heads) == (MODEL, 30, 3)
        assert (ready.kv.block_size, ready.kv.dtype) == (32, "bfloat16")


def test_a_decoder_with_another_page_size_is_held_back(fleet):
    plan = fleet.client.plan(fleet.prefill.summary().name, fleet.misfit.summary().name)
    assert [reason.code for reason in plan.reasons] == ["kv_mismatch"]
    fleet.await_routed(fleet.prefill, fleet.decode)
    name = fleet.misfit.summary().name
    fleet.feed.eventually(lambda: any("held back" in line and name in line for line in fleet.feed.log().splitlines()))


@pytest.mark.parametrize("word", ["apple", "tiger", "garden", "window"])
def test_a_request_is_answered_through_the_router(fleet, word):
    fleet.await_routed(fleet.prefill, fleet.decode)
    assert word in complete(fleet.router, question(word))


def test_a_stream_outlasts_sigterm(fleet):
    fleet.check_a_stream_outlasts_sigterm(fleet.decode)


def test_a_switch_of_role_is_a_new_boot(fleet):
    before = fleet.misfit.summary()
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    with send(f"{fleet.misfit.url}/pd_role_switch", {"new_role": "prefill"}, headers) as reply:
        assert json.load(reply)["success"]
    fleet.misfit.eventually(lambda: fleet.misfit.seen()[-1].role == "prefill")
    after = fleet.misfit.await_state("ready")
    assert (after.name, after.role, after.kv.block_size) == (before.name, "prefill", 64)
    assert after.boot_id != before.boot_id
