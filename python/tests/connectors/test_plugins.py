"""The plug-ins on the real workers of vLLM's and vllm-ascend's Mooncake connectors, beside stock ones.

The asker is the side that keeps the other's addresses: the decode, except in the layerwise connector.
"""

import contextlib
import itertools
import signal

import pytest
from engines import Fleet, begin, finish, transfer

from agent_process import Agent
from kvregistry import Rank
from registry_process import eventually


def ready(client, engine):
    engine.started()
    return eventually(lambda: [e for e in client.engines(state="ready").engines if e.boot_id == engine.boot_id])[0]


def assert_published(client, engine):
    ready(client, engine)
    workers = client.lookup(engine.name).workers
    assert [list(worker.kv_base_addrs) for worker in workers] == engine.ask("addresses")
    assert [(worker.rank.tp, worker.engine_id) for worker in workers] == [
        (tp, engine.shape.engine_id) for tp in range(engine.shape.tp)
    ]


@pytest.mark.parametrize(
    ("connector", "prefill_tp", "decode_tp"),
    [("mooncake", 1, 2), ("mooncake", 2, 1), ("ascend", 2, 1), ("ascend", 2, 2), ("ascend-layerwise", 2, 1)],
)
def test_bytes_move_by_the_registrys_addresses_across_kill_9(client, env, tmp_path, connector, prefill_tp, decode_tp):
    with Fleet(connector, tmp_path, env, prefill_tp, decode_tp) as fleet:
        asker, stock, peer = fleet.start(fleet.asker), fleet.start(fleet.asker, plugin=False), fleet.start(fleet.asked)
        assert_published(client, asker)
        assert_published(client, peer)
        asker.await_link(peer)
        assert all(asker.ask("is_untouched") + peer.ask("is_untouched"))
        assert (transfer(asker, peer).outcome, transfer(stock, peer).outcome) == ("right", "right")
        assert all(stock.ask("queries"))
        assert {engine.name for engine in client.engines(state="all").engines} == {asker.name, peer.name}

        peer = fleet.restart(peer, same_id=True)
        asker.await_link(peer)
        assert (transfer(asker, peer).outcome, transfer(stock, peer).outcome) == ("right", "failed")

        peer = fleet.restart(peer, same_id=False)
        asker.await_link(peer)
        assert (transfer(asker, peer).outcome, transfer(stock, peer).outcome) == ("right", "right")
        assert (set(asker.ask("peers")), set(stock.ask("peers"))) == ({1}, {2})
        # A layerwise prefill whose ranks exchange heads asks each new peer, since it opens the link then.
        assert asker.ask("queries") == [3 if connector == "ascend-layerwise" else 0] * asker.shape.tp


def test_bytes_move_under_agents_and_with_a_new_peer_while_they_hang(registry, client, tmp_path, connector):
    with contextlib.ExitStack() as stack:
        # The ranks are not told where the registry is.
        fleet, agents = stack.enter_context(Fleet(connector, tmp_path, {}, prefill_tp=2, decode_tp=1)), []

        def start(role):
            agents.append(
                stack.enter_context(Agent(registry.url, client.namespace, f"{role}-{len(agents)}", "--revision", "v1"))
            )
            engine = fleet.start(role, environment=agents[-1].env)
            engine.boot_id = eventually(lambda: [e for e in client.engines().engines if e.name == engine.name])[
                0
            ].boot_id
            return engine

        asker, peer = start(fleet.asker), start(fleet.asked)
        for engine in (asker, peer):
            assert_published(client, engine)
            assert client.engine(engine.name).model.revision == "v1"
        asker.await_link(peer)
        assert transfer(asker, peer).outcome == "right"

        for agent in agents:
            agent.process.send_signal(signal.SIGSTOP)
        stranger = fleet.start(fleet.asked, plugin=False)
        assert (transfer(asker, peer).outcome, transfer(asker, stranger).outcome) == ("right", "right")


@pytest.mark.parametrize("connector", ["mooncake"])
def test_a_mooncake_prefill_is_found_by_a_router_and_drops_a_dead_decode(client, fleet):
    prefill, stock, decode = fleet.start("prefill"), fleet.start("prefill", plugin=False), fleet.start("decode")
    ready(client, prefill)
    prefill.all("has_seen", decode.name, decode.boot_id)
    leg = client.transfer(prefill.name, decode.name).consumer.body["kv_transfer_params"]
    assert leg["remote_bootstrap_addr"] == f"http://127.0.0.1:{prefill.shape.port}"
    assert leg["remote_engine_id"] == prefill.shape.engine_id
    assert (transfer(prefill, decode).outcome, transfer(stock, decode).outcome) == ("right", "right")

    # The decode dies while its call waits for the prompt.
    decode.ask("receive", "late", prefill.shape)
    prefill.all("is_called", "late")
    decode = fleet.restart(decode, same_id=False)
    prefill.all("has_seen", decode.name, decode.boot_id)
    prefill.ask("send", "late", decode.shape)
    prefill.all("logged", "kvregistry refuses peer")

    assert (transfer(prefill, decode).outcome, transfer(stock, decode).outcome) == ("right", "right")
    assert (prefill.ask("peers"), stock.ask("peers")) == ([1], [2])


def test_a_request_for_a_dead_peer_fails_with_the_reason_and_dials_nothing(client, fleet, connector):
    asker, dead, live = fleet.start(fleet.asker), fleet.start(fleet.asked), fleet.start(fleet.asked)
    asker.await_link(dead)
    asker.await_link(live)
    side_channel = client.lookup(dead.name).workers[0].ports["zmq" if connector == "mooncake" else "side_channel"]
    dead.kill()
    client.evict(dead.name, dead.boot_id)
    asker.all("has_seen", dead.name, None)

    request = begin(asker, dead)
    if fleet.asker == "decode":
        assert finish(*request).outcome == "failed"
    asker.all("logged", f"evicted: boot {dead.boot_id} of {dead.name}")
    assert transfer(asker, live).outcome == "right"
    assert asker.ask("peers") == [1]
    assert (asker.ask("queries"), asker.ask("dialled", side_channel)) == ([0], [False])


def test_another_model_is_refused_unless_refusals_are_warnings(fleet):
    asker, lenient = fleet.start(fleet.asker), fleet.start(fleet.asker, environment={"KVREGISTRY_REFUSALS": "warn"})
    stock = fleet.start(fleet.asker, plugin=False)
    other = fleet.start(fleet.asked, served_as="another", environment={"KVREGISTRY_REFUSALS": "warn"})
    for engine in (asker, lenient):
        engine.all("has_seen", other.name, other.boot_id)

    assert [transfer(engine, other).outcome for engine in (asker, lenient, stock)] == ["failed", "right", "right"]
    for engine in (asker, lenient):
        engine.all("logged", f"{other.name} is incompatible: model_mismatch")


@pytest.mark.parametrize("connector", ["mooncake"])
def test_a_mooncake_prefill_tells_an_incompatible_decode_why(fleet):
    prefill = fleet.start("prefill")
    decode = fleet.start("decode", served_as="another", environment={"KVREGISTRY_REFUSALS": "warn"})
    prefill.all("has_seen", decode.name, decode.boot_id)
    assert transfer(prefill, decode).outcome == "failed"
    decode.all("logged", f"{decode.name} is incompatible: model_mismatch")


@pytest.mark.parametrize("connector", ["ascend-layerwise"])
def test_a_block_size_that_ends_a_stock_layerwise_prefill_fails_one_request(fleet):
    prefill, stock = fleet.start("prefill", block_size=64), fleet.start("prefill", block_size=64, plugin=False)
    smaller, equal = fleet.start("decode"), fleet.start("decode", block_size=64)
    prefill.all("has_seen", smaller.name, smaller.boot_id)

    assert transfer(prefill, smaller).outcome == "failed"
    prefill.all("logged", f"{smaller.name} is incompatible: kv_mismatch")
    assert transfer(prefill, equal).outcome == "right"
    with pytest.raises(AssertionError, match="Remote block size must be divisible"):
        transfer(stock, smaller)


@pytest.mark.parametrize("connector", ["mooncake", "ascend"])
def test_a_transfer_under_way_finishes_though_its_peer_has_ended(client, fleet, connector):
    prefill, decode = fleet.start("prefill"), fleet.start("decode")
    decode.await_link(prefill)
    mover = prefill if connector == "mooncake" else decode
    mover.ask("close_gate")
    request = begin(prefill, decode)
    mover.all("is_at_gate")
    client.evict(prefill.name, prefill.boot_id)
    decode.all("has_seen", prefill.name, None)

    mover.ask("open_gate")
    assert finish(*request).outcome == "right"
    assert decode.ask("queries") == [0]
    eventually(lambda: decode.ask("peers") == [0])


def test_without_connecting_ahead_a_request_asks_the_registry(client, fleet, connector):
    asker = fleet.start(fleet.asker, environment={"KVREGISTRY_CONNECT_AHEAD": "0"})
    peer = fleet.start(fleet.asked)
    ready(client, asker)
    asker.all("has_seen", peer.name, peer.boot_id)
    assert asker.ask("peers") == [0]
    assert transfer(asker, peer).outcome == "right"
    # The layerwise connector meets a peer on the engine's loop, which does not wait for the registry.
    assert asker.ask("queries") == [1 if connector == "ascend-layerwise" else 0]


def test_the_side_channel_serves_while_the_registry_is_stopped(own_registry, connector, tmp_path):
    with Fleet(connector, tmp_path, {"KVREGISTRY_SERVER": own_registry.url}) as fleet:
        asker, known = fleet.start(fleet.asker), fleet.start(fleet.asked)
        asker.await_link(known)
        own_registry.kill()
        assert (transfer(asker, known).outcome, asker.ask("queries")) == ("right", [0])
        assert (transfer(asker, fleet.start(fleet.asked)).outcome, asker.ask("queries")) == ("right", [1])

        # Only vLLM's own connector keeps a configured engine id. Like stock, it loses a request to the old address.
        same_id = connector == "mooncake"
        known = fleet.restart(known, same_id=same_id)
        outcomes = [transfer(asker, known).outcome for _ in range(2)]
        assert outcomes == ["failed" if same_id else "right", "right"]


def test_an_engine_whose_hooks_differ_runs_as_stock_with_a_warning(client, fleet):
    asker, peer = fleet.start(fleet.asker, other_version=True), fleet.start(fleet.asked)
    assert (transfer(asker, peer).outcome, asker.ask("queries")) == ("right", [1])
    assert asker.ask("logged", "runs as stock") == [1]
    (warning,) = eventually(lambda: [w for e in client.engines(state="all").engines for w in e.warnings])
    assert "takes (args)" in warning


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_whichever_step_of_start_up_fails_the_engine_is_stock_and_says_so(client, fleet, role):
    peer = fleet.start("decode" if role == "prefill" else "prefill", plugin=False)
    for number in itertools.count():
        engine = fleet.start(role, failing_step=number)
        (step,) = engine.ask("failed_step")
        if step is None:
            break
        assert (engine.ask("wrapped_methods"), transfer(engine, peer).outcome) == ([[]], "right"), step
        (listed,) = eventually(lambda name=engine.name: [e for e in client.engines().engines if e.name == name])
        (warning,) = listed.warnings
        assert listed.provisional
        assert warning.endswith(f"runs as stock: injected into {step}")
        engine.kill()
    assert number > 10
    assert engine.ask("wrapped_methods") != [[]] or (fleet.connector, role) == ("ascend-layerwise", "decode")
    assert_published(client, engine)


def test_if_one_rank_fails_to_start_the_other_acts_as_stock_too(client, env, tmp_path, connector):
    with Fleet(connector, tmp_path, env, 2, 2) as fleet:
        asker = fleet.start(fleet.asker, failing_step=0)
        other = fleet.start(fleet.asked, served_as="another", environment={"KVREGISTRY_REFUSALS": "warn"})
        ready(client, other)
        assert [bool(wrapped) for wrapped in asker.ask("wrapped_methods")] == [True, False]
        eventually(lambda: client.engine(asker.name).missing == (Rank(tp=1),))
        assert (transfer(asker, other).outcome, asker.ask("queries")) == ("right", [1, 1])


@pytest.mark.parametrize("connector", ["ascend"])
def test_an_ascend_rank_publishes_the_port_that_a_recovery_gave_it(client, fleet):
    prefill = fleet.start("prefill")
    before = ready(client, prefill)
    (port,) = prefill.ask("recover")
    prefill.ask("idle")
    eventually(lambda: client.engine(prefill.name).version != before.version)
    assert client.lookup(prefill.name).workers[0].ports["rpc"] == port

    decode = fleet.start("decode")
    decode.await_link(prefill)
    assert (transfer(prefill, decode).outcome, decode.ask("queries")) == ("right", [0])
    prefill.ask("close")
    assert client.engine(prefill.name).reason == "stopped"
