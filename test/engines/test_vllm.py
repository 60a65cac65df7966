"""The documented vLLM recipe, with NIXL over TCP, behind vllm-router. The tests share engines, in order.

The first ones run the agent on engines with and without the plug-in, and the last ones the whole stack.
"""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import shared_cores
from fleet import IDLE, CountedEngine, Fleet, send, timed
from model import MODEL
from serving import START_TIMEOUT, complete, first_leg, get, post, question
from whole_stack import Recipe, Scenarios, Stack

from installation import installed
from ports import free_port

ENVIRONMENT = Path(os.environ["KVREGISTRY_TEST_ENGINE"])
ROUTER = "vllm-router", ["vllm-router", "--enable-igw"]
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
CPU_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}
CPU_FLAGS = [
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "1024", "--max-num-seqs", "4"),
    *("--kv-cache-memory-bytes", "128M"),
]


def alias_distribution(directory):
    """`vllm serve` looks up the version of a distribution named vllm, and the CPU build has another name."""
    (installed,) = ENVIRONMENT.glob("lib/*/site-packages/vllm_cpu-*.dist-info")
    version = installed.stem.partition("-")[2] + "+cpu"
    alias = directory / f"vllm-{version}.dist-info"
    alias.mkdir()
    (alias / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")


def launch(fleet, kv_role, flags=(), **transfer):
    """Returns a command and its variables."""
    command = [ENVIRONMENT / "bin" / "vllm", "serve", MODEL, *CPU_FLAGS, *flags]
    if kv_role:
        transfer |= {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        command += ["--kv-transfer-config", json.dumps(transfer)]
    shared_cores.install(fleet.directory)
    path = str(fleet.directory)
    return command, CPU_ENV | {"PYTHONPATH": path, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}


def start(fleet, label, kv_role, env=None, **transfer):
    # A prefill engine must not give up on its KV while a test runs.
    command, own = launch(fleet, kv_role, kv_connector_extra_config={"kv_lease_duration": 3600}, **transfer)
    return fleet.engine(label, command, own | (env or {}))


def transferred_tokens(decode):
    pattern = r'^vllm:prompt_tokens_by_source_total{.*source="external_kv_transfer".*} (\S+)$'
    return float(re.search(pattern, get(f"{decode.url}/metrics"), re.MULTILINE)[1])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A stock pair, and a pair with the plug-in, which the first tests end."""
    with Fleet(tmp_path_factory.mktemp("vllm")) as fleet:
        alias_distribution(fleet.directory)
        fleet.start(*ROUTER)
        (package := fleet.directory / "package").mkdir()
        ours = {"PYTHONPATH": f"{fleet.directory}:{installed(package)}", "KVREGISTRY_LABEL": "zone=a"}
        fleet.prefill = start(fleet, "prefill", "kv_producer")
        fleet.decode = start(fleet, "decode", "kv_consumer", {"VLLM_SERVER_DEV_MODE": "1"})
        fleet.our_prefill = start(fleet, "our-prefill", "kv_producer", ours)
        fleet.our_decode = start(fleet, "our-decode", "kv_consumer", ours)
        fleet.engines = [fleet.prefill, fleet.decode, fleet.our_prefill, fleet.our_decode]
        for engine in fleet.engines:
            engine.await_state("ready", timeout=START_TIMEOUT)
        yield fleet


def test_engines_are_starting_and_then_ready_with_what_was_learned(fleet):
    for engine, role in zip(fleet.engines, ["prefill", "decode"] * 2, strict=True):
        first, ready = engine.seen()[0], engine.summary()
        assert (first.reason, first.boot_id) == ("starting", ready.boot_id)
        assert (ready.role, ready.connector, ready.warnings) == (role, "nixl", ())
        assert (ready.model.name, ready.model.layers, ready.model.kv_heads) == (MODEL, 30, 3)
        assert (ready.kv.block_size, ready.kv.dtype) == (128, "float32")


def test_the_plugin_has_its_agents_labels(fleet):
    assert fleet.our_prefill.summary().kv.hash
    assert fleet.our_prefill.summary().labels == {"zone": "a"}


def test_what_the_agent_learns_pairs_with_what_the_plugin_declares(fleet):
    for prefill, decode in ((fleet.prefill, fleet.our_decode), (fleet.our_prefill, fleet.decode)):
        assert fleet.client.plan(prefill.summary().name, decode.summary().name).verdict == "pairs"
        assert prefill.summary().model == decode.summary().model
    fleet.await_routed(*fleet.engines)


def test_a_prefill_waits_until_its_kv_is_fetched_and_is_then_stopped(fleet):
    prefill, decode = fleet.our_prefill, fleet.our_decode
    params = first_leg(prefill.url, question("tiger"))
    prefill.process.terminate()
    prefill.await_state("draining")
    time.sleep(8)  # The agent keeps the time, and would have found an idle engine several times over.
    assert IDLE not in prefill.log()

    # Only the KV has this word.
    assert "tiger" in complete(decode.url, question("apple") | {"kv_transfer_params": params})
    with timed("from the decode's answer to the exit of the prefill's agent"):
        assert prefill.await_end()["reason"] == "stopped"
    assert IDLE in prefill.log()


def test_the_death_of_the_engine_core_is_a_crash(fleet):
    engine = fleet.our_decode
    earlier = len(engine.seen())
    with timed("from kill -9 of the core to the end of routing"):
        os.kill(engine.child_named("EngineCore"), signal.SIGKILL)
        fleet.feed.eventually(lambda: engine.seen()[earlier:])
    with timed("from then to the agent's exit"):
        boot = engine.await_end()
    assert (boot["reason"], boot["exit_code"]) == ("crashed", engine.process.returncode)
    fleet.feed.eventually(lambda: engine.seen()[-1].state == "down")
    assert "ready" not in [summary.state for summary in engine.seen()[earlier:]]


def test_a_request_is_answered_through_the_router_from_transferred_kv(fleet):
    fleet.await_routed(fleet.prefill, fleet.decode)
    before = transferred_tokens(fleet.decode)
    assert "garden" in complete(fleet.router, question("garden"))
    fleet.decode.eventually(lambda: transferred_tokens(fleet.decode) > before)


@pytest.mark.parametrize(("route", "undo", "reason"), [("pause", "resume", "paused"), ("sleep", "wake_up", "asleep")])
def test_an_engine_that_cannot_serve_leaves_the_router(fleet, route, undo, reason):
    with timed(f"from /{route} to unready"):
        send(f"{fleet.decode.url}/{route}", {}).close()
        fleet.decode.await_state("unready", reason)
    fleet.await_routed(fleet.prefill)
    send(f"{fleet.decode.url}/{undo}", {}).close()
    fleet.await_routed(fleet.prefill, fleet.decode)


def test_an_engine_with_a_frozen_core_leaves_the_router(fleet):
    core = fleet.decode.child_named("EngineCore")
    with timed("from SIGSTOP of the core to unready"):
        os.kill(core, signal.SIGSTOP)
        fleet.decode.await_state("unready", "not responding")
    fleet.await_routed(fleet.prefill)
    os.kill(core, signal.SIGCONT)
    fleet.await_routed(fleet.prefill, fleet.decode)


def test_a_second_start_on_the_same_port_disturbs_nobody(fleet):
    first = fleet.decode
    before, earlier = first.summary(), len(first.seen())
    second = fleet.engine("second", first.command, first.env, first.port)
    assert second.wait() != 0
    assert "Address already in use" in second.log()
    assert (first.summary(), first.seen()[earlier:]) == (before, [])


def test_dp_ranks_are_one_engine_with_the_operators_values_one_lease_and_one_watch(fleet):
    command, env = launch(fleet, "kv_both", ["--data-parallel-size", "2"])
    env["PYTHONPATH"] += f":{installed(fleet.directory / 'package')}"
    wide = fleet.own(CountedEngine(fleet, "wide", command, env, ["--role", "decode", "--revision", "v1"]))
    summary = wide.await_state("ready", timeout=START_TIMEOUT)
    assert (summary.role, summary.model.revision, summary.parallel.dp, summary.warnings) == ("decode", "v1", 2, ())
    assert summary.kv.hash
    assert {seen.name for seen in wide.seen()} == {summary.name}
    for replica, word in zip(summary.replicas, ("tiger", "garden"), strict=True):
        rank = {"X-data-parallel-rank": str(replica.dp)}
        assert first_leg(wide.url, question("window"), rank)["remote_engine_id"] == replica.engine_id
        params = first_leg(fleet.prefill.url, question(word))
        _, reply = post(wide.url, question("apple") | {"kv_transfer_params": params}, rank)
        assert word in reply["choices"][0]["text"]
    assert wide.leases_and_watches() == (1, 1)
    wide.process.terminate()
    assert wide.await_end()["reason"] == "stopped"


def test_a_stream_outlasts_sigterm(fleet):
    fleet.await_routed(fleet.prefill, fleet.decode)
    fleet.check_a_stream_outlasts_sigterm(fleet.decode)


def test_an_idle_engine_is_stopped_when_its_agent_exits(fleet):
    with timed("from SIGTERM to the exit of an idle engine's agent"):
        fleet.prefill.process.terminate()
        assert fleet.prefill.await_end()["reason"] == "stopped"


class Vllm(Recipe):
    def __init__(self, fleet):
        self.fleet = fleet

    def launch(self, role, mismatched=False):
        # Without a prefix cache, every request moves its whole prompt's KV.
        flags = ["--no-enable-prefix-caching", *(["--block-size", "256"] if mismatched else [])]
        command, env = launch(self.fleet, KV_ROLES.get(role), flags)
        return command, env | {"PYTHONPATH": installed(self.fleet.directory)}

    def ask(self, prefill, decode, body):
        return complete(decode.url, body | {"kv_transfer_params": first_leg(prefill.url, body)})

    def warm_up(self, prefill, body):
        complete(prefill.url, body)

    def is_connected(self, prefill, decode):
        return f"connected ahead to peer {engine_id(prefill)}" in decode.log()


class VllmStack(Stack):
    def measure_first_request(self, event, prefill):
        decode = self.decodes[0]
        before = transferred_tokens(decode)
        super().measure_first_request(event, prefill)
        assert transferred_tokens(decode) > before
        # The one handshake was that before the first request.
        pattern = rf"handshake with peer {engine_id(prefill)} had (.*) from the side channel"
        assert re.findall(pattern, decode.log()) == ["1 answers from the registry and 0"]


def engine_id(engine):
    return engine.summary().replicas[0].engine_id


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("vllm-stack")) as fleet:
        alias_distribution(fleet.directory)
        fleet.start(*ROUTER)
        with VllmStack(Vllm(fleet), fleet) as stack:
            yield stack


class TestWholeStack(Scenarios):
    pass
