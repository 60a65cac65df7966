"""SGLang's plug-in beside stock controls, which run with KVREGISTRY_PLUGINS=off. The tests share engines, in order."""

import contextlib
import dataclasses
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fleet import CountedEngine, Fleet, Program, send
from model import MODEL
from serving import START_TIMEOUT, complete, post, question
from sglang_recipe import PAGE_SIZE, PYTHON, ROUTER, SGLang, ranks

from installation import SWITCH
from kvregistry import Rank, Spec
from registry_process import eventually

ADMIN_KEY = "open-sesame"
SWITCHABLE = ["--enable-pd-role-switch", "--admin-api-key", ADMIN_KEY]
STOCK = {"KVREGISTRY_PLUGINS": "off"}
# A restart here outlasts two heartbeats. With so long an interval it falls between two, as a quick one does.
RARE_HEARTBEATS = {"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "3600"}


def start(fleet, label, role, env=None, **options):
    command, variables = fleet.sglang.launch(role, **options)
    return fleet.engine(label, command, variables | RARE_HEARTBEATS | (env or {}))


def start_wide(fleet, role):
    command, variables = fleet.sglang.launch(role, flags=["--tp-size", "2"])
    flags = ["--revision", "v1", "--ttl", "45s"]
    return fleet.own(CountedEngine(fleet, f"wide-{role}", command, variables | RARE_HEARTBEATS, flags))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("sglang-plugin")) as fleet:
        fleet.start(*ROUTER)
        fleet.sglang = SGLang(fleet)
        fleet.prefill, fleet.decode = start(fleet, "prefill", "prefill"), start(fleet, "decode", "decode")
        fleet.stock_prefill = start(fleet, "stock-prefill", "prefill", STOCK, flags=SWITCHABLE)
        # This request limit is 300 s by default.
        fleet.stock_decode = start(
            fleet, "stock-decode", "decode", STOCK | {"SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "15"}
        )
        fleet.misfit = start(fleet, "misfit", "prefill", mismatched=True, flags=SWITCHABLE)
        for engine in (fleet.prefill, fleet.decode, fleet.stock_prefill, fleet.stock_decode, fleet.misfit):
            engine.await_state("ready", timeout=START_TIMEOUT)
        yield fleet


def spec_of(engine):
    summary = engine.summary()
    own = ("endpoint", "bootstrap", "workerless")
    return {field.name: getattr(summary, field.name) for field in dataclasses.fields(Spec) if field.name not in own}


def check_published(fleet, engine):
    workers = fleet.client.lookup(engine.summary().name).workers
    published = [(worker.ports["zmq"], list(worker.kv_base_addrs)) for worker in workers]
    engine.eventually(lambda: published == [(rank["port"], rank["kv_base_addrs"]) for rank in ranks(engine)])
    assert [len(worker.kv_base_addrs) for worker in workers] == [60] * len(workers)


def refusal(fleet, prefill, decode):
    """Sends only the decoder's leg, and returns its error."""
    status, reply = post(decode.url, fleet.sglang.leg(prefill, question("apple")))
    assert status == 500, reply
    return json.dumps(reply)


@contextlib.contextmanager
def unanswered(engine, body):
    """Sends a request that will get no answer. Closing its connection aborts it."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", engine.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        yield


def switch(engine, role):
    before = engine.summary()
    body = {"new_role": role, "decode_cuda_graph_memory_gb": 0}
    with send(f"{engine.url}/pd_role_switch", body, {"Authorization": f"Bearer {ADMIN_KEY}"}) as reply:
        assert json.load(reply)["success"]
    engine.eventually(lambda: engine.seen()[-1].boot_id != before.boot_id and engine.seen()[-1].role == role)
    after = engine.await_state("ready")
    assert (after.name, after.kv, after.warnings) == (before.name, before.kv, ())
    return after


def test_stock_engines_are_starting_and_then_ready_with_what_the_agent_learned(fleet):
    for engine, role in ((fleet.stock_prefill, "prefill"), (fleet.stock_decode, "decode")):
        first, ready = engine.seen()[0], engine.summary()
        assert (first.reason, first.boot_id) == ("starting", ready.boot_id)
        assert (ready.role, ready.connector, ready.warnings) == (role, "sglang", ())
        assert (ready.model.name, ready.model.layers, ready.model.kv_heads) == (MODEL, 30, 3)
        assert (ready.kv.block_size, ready.kv.dtype) == (PAGE_SIZE, "float32")
        assert "kvregistry: registering" not in engine.log()


def test_the_plugin_declares_the_spec_that_the_agent_learns_and_the_real_addresses(fleet):
    for engine, stock in ((fleet.prefill, fleet.stock_prefill), (fleet.decode, fleet.stock_decode)):
        assert spec_of(engine) == spec_of(stock)
        check_published(fleet, engine)


def test_a_version_whose_hooks_differ_is_left_as_stock_with_a_warning(fleet):
    code = """if True:
        import time
        from sglang.srt.disaggregation.common.conn import CommonKVReceiver
        from sglang.srt.disaggregation.decode import DecodePreallocQueue
        from sglang.srt.plugins import load_plugins

        del CommonKVReceiver._setup_bootstrap_infos
        stock = DecodePreallocQueue._init_kv_manager
        load_plugins()
        print("unchanged:", DecodePreallocQueue._init_kv_manager is stock, flush=True)
        time.sleep(600)
    """
    env = fleet.sglang.launch(None)[1] | fleet.env | {"KVREGISTRY_PLUGINS": SWITCH, "KVREGISTRY_NAME": "other"}
    other = fleet.own(Program(fleet.directory / "other.log", [PYTHON, "-c", code], env))
    other.eventually(lambda: "unchanged: True" in other.log(), START_TIMEOUT)
    (warning,) = other.eventually(lambda: [text for s in fleet.seen if s.name == "other" for text in s.warnings][:1])
    assert "runs as stock: MooncakeKVReceiver._setup_bootstrap_infos() is missing" in warning
    assert warning in other.log()
    other.kill()


def test_a_decoder_connects_ahead_with_addresses_from_the_registry(fleet):
    for prefill in (fleet.prefill, fleet.stock_prefill):
        fleet.decode.eventually(lambda prefill=prefill: fleet.sglang.is_connected(prefill, fleet.decode))
    assert ranks(fleet.decode)[0]["port"] in ranks(fleet.prefill)[0]["sockets"]
    assert ranks(fleet.stock_decode)[0]["prefills"] == []
    for prefill in (fleet.prefill, fleet.stock_prefill):
        for decode, word in ((fleet.decode, "tiger"), (fleet.stock_decode, "garden")):
            assert word in fleet.sglang.ask(prefill, decode, question(word))
    fleet.stock_decode.eventually(lambda: len(ranks(fleet.stock_decode)[0]["rank_lookups"]) == 2)
    assert ranks(fleet.decode)[0]["rank_lookups"] == []


def test_a_prefill_with_another_page_size_is_held_back(fleet):
    plan = fleet.client.plan(fleet.misfit.summary().name, fleet.decode.summary().name)
    assert [reason.code for reason in plan.reasons] == ["kv_mismatch"]
    fleet.await_routed(fleet.prefill, fleet.decode, fleet.stock_prefill, fleet.stock_decode)
    fleet.await_held_back(fleet.misfit)
    assert "window" in complete(fleet.router, question("window"))


def test_engines_serve_while_their_agents_hang(fleet):
    agents = fleet.prefill.process, fleet.decode.process
    boots = [engine.summary().boot_id for engine in (fleet.prefill, fleet.decode)]
    for agent in agents:
        agent.send_signal(signal.SIGSTOP)
    try:
        assert "tiger" in fleet.sglang.ask(fleet.prefill, fleet.decode, question("tiger"))
        eventually(lambda: all("the watch is broken" in engine.log() for engine in (fleet.prefill, fleet.decode)))
        assert "garden" in fleet.sglang.ask(fleet.prefill, fleet.decode, question("garden"))
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGCONT)
    assert [engine.await_state("ready").boot_id for engine in (fleet.prefill, fleet.decode)] == boots
    fleet.await_routed(fleet.prefill, fleet.decode, fleet.stock_prefill, fleet.stock_decode)


def test_requests_for_a_dead_prefill_fail_with_the_reason(fleet):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(refusal, fleet, fleet.prefill, fleet.decode)
        fleet.decode.eventually(lambda: ranks(fleet.decode)[0]["rooms"])
        fleet.prefill.crash()
        assert "kvregistry dropped prefill" in waiting.result()
    assert "crashed: boot" in refusal(fleet, fleet.prefill, fleet.decode)


def test_a_quick_restart_of_a_prefill_hangs_only_the_stock_decoder(fleet):
    fleet.prefill.wait()
    fleet.prefill = fleet.prefill.again()
    fleet.prefill.await_state("ready", timeout=START_TIMEOUT)
    assert "apple" in fleet.sglang.ask(fleet.prefill, fleet.decode, question("apple"))

    leg = fleet.sglang.leg(fleet.prefill, question("apple"))
    with unanswered(fleet.prefill, leg):
        status, reply = post(fleet.stock_decode.url, leg)
    assert status == 500
    assert "timed out" in json.dumps(reply)


def test_a_mismatched_prefill_fails_its_request_and_ends_only_the_stock_decoder(fleet):
    assert "kv_mismatch" in refusal(fleet, fleet.misfit, fleet.decode)
    assert "tiger" in fleet.sglang.ask(fleet.prefill, fleet.decode, question("tiger"))

    with unanswered(fleet.stock_decode, fleet.sglang.leg(fleet.misfit, question("apple"))):
        assert fleet.stock_decode.await_end()["reason"] == "crashed"
    assert "Page size mismatch" in fleet.stock_decode.log()


def test_a_stream_outlasts_sigterm_and_only_the_stock_prefill_keeps_the_dead_decoder(fleet):
    fleet.await_routed(fleet.prefill, fleet.decode, fleet.stock_prefill)
    port = ranks(fleet.decode)[0]["port"]

    def holders(prefill):
        return {table for table in ("decoders", "sessions", "sockets") if port in ranks(prefill)[0][table]}

    assert holders(fleet.prefill) == holders(fleet.stock_prefill) == {"decoders", "sessions", "sockets"}
    fleet.check_a_stream_outlasts_sigterm(fleet.decode)
    fleet.prefill.eventually(lambda: not holders(fleet.prefill) and not ranks(fleet.prefill)[0]["buffers"])
    assert holders(fleet.stock_prefill) == {"decoders", "sessions", "sockets"}


def test_with_the_registry_away_kv_moves_at_tp_2_by_the_side_channel_and_a_mismatch_is_survived(fleet):
    fleet.registry.stop()
    try:
        fleet.wide_prefill, fleet.wide_decode = start_wide(fleet, "prefill"), start_wide(fleet, "decode")
        prefill, decode = fleet.wide_prefill.await_healthy(), fleet.wide_decode.await_healthy()
        assert "Page size mismatch" in refusal(fleet, fleet.misfit, decode)
        assert "garden" in fleet.sglang.ask(prefill, decode, question("garden"))
        decode.eventually(lambda: [len(rank["rank_lookups"]) for rank in ranks(decode)] == [1, 1])
    finally:
        fleet.registry.start(settle="10s")
    for engine in (prefill, decode):
        assert engine.await_state("ready").parallel.tp == 2
        check_published(fleet, engine)


def test_the_operators_values_join_the_plugins_and_two_ranks_cost_one_lease_and_one_watch(fleet):
    for engine in (fleet.wide_prefill, fleet.wide_decode):
        summary = engine.summary()
        assert (summary.model.revision, summary.model.layers, summary.warnings) == ("v1", 30, ())
        assert [rank.ttl_seconds for rank in fleet.client.ranks(summary.name)] == [45, 45]
        engine.eventually(lambda engine=engine: engine.log().count("connected ahead") >= 2)
        assert engine.leases_and_watches() == (1, 1)


def test_each_rank_at_tp_2_keeps_an_evicted_decoder_until_its_process_is_gone(fleet):
    prefill, decode = fleet.wide_prefill, fleet.wide_decode
    prefill.eventually(lambda: prefill.log().count("connected ahead") == 2)
    fleet.client.evict(decode.summary().name, decode.summary().boot_id)
    decode.await_state("down")
    for word in ("window", "apple"):
        assert word in fleet.sglang.ask(prefill, decode, question(word))
    decode.crash()
    prefill.eventually(lambda: [rank["decoders"] for rank in ranks(prefill)] == [[], []])
    prefill.kill()


def test_a_switch_of_role_is_a_new_boot_with_new_ranks(fleet):
    assert switch(fleet.stock_prefill, "decode").workerless
    for role in ("decode", "prefill"):
        switch(fleet.misfit, role)
        check_published(fleet, fleet.misfit)
    fleet.stock_prefill.kill()


def test_a_switched_engine_takes_kv_from_the_dp_rank_that_the_request_names(fleet):
    prefill = start(fleet, "replicas", "prefill", mismatched=True, flags=["--dp-size", "2"])
    switch(fleet.misfit, "decode")
    name = prefill.await_state("ready", timeout=START_TIMEOUT).name
    assert [worker.rank for worker in fleet.client.lookup(name).workers] == [Rank(dp=0), Rank(dp=1)]
    prefill.eventually(lambda: fleet.sglang.is_connected(prefill, fleet.misfit))
    for dp, word in ((1, "tiger"), (0, "garden")):
        assert word in fleet.sglang.ask(prefill, fleet.misfit, question(word), prefill_dp=dp)
    assert ranks(fleet.misfit)[0]["rank_lookups"] == []
    prefill.kill()


def test_whichever_step_of_start_up_fails_the_engine_is_stock_and_says_so(fleet):
    failing = {"SGLANG_PLUGINS": "probe,failing_steps"}
    prefill, decode = (start(fleet, f"failing-{role}", role, failing) for role in ("prefill", "decode"))
    for engine in (prefill, decode):
        summary = engine.await_state("ready", timeout=START_TIMEOUT)
        changed = json.loads(Path(f"{engine.env['PROBE_PATH']}.steps").read_text())
        assert len(changed) > 10
        assert {step: names for step, names in changed.items() if names} == {}
        assert all(f"runs as stock: injected into {step}" in engine.log() for step in changed)
        assert summary.warnings
        assert all("runs as stock: injected into" in warning for warning in summary.warnings)
    assert decode.summary().workerless
    assert "tiger" in fleet.sglang.ask(prefill, decode, question("tiger"))
    decode.eventually(lambda: ranks(decode)[0]["rank_lookups"])
