"""The NIXL plug-in inside vLLM's real engine core, with real NIXL transfers and a real registry."""

import itertools
import os
import signal
import sys
import uuid
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import vllm
import zmq
from model import MODEL
from modelless import BLOCK, Engine
from vllm import envs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.engine.arg_utils import EngineArgs
from vllm.ray.ray_env import get_env_vars_to_copy

import kvregistry
from agent_process import Agent
from failing_steps import FailingStep
from installation import SWITCH
from kvregistry.plugins import vllm as entry_point
from kvregistry.plugins.core import versions
from kvregistry.plugins.vllm import launch
from kvregistry.plugins.vllm.config import _port_offset
from registry_process import eventually
from samples import spec

STOCK_LOOKUP = vars(KVConnectorFactory)["get_connector_class"]
STOCK_CONFIG = EngineArgs.create_engine_config


@pytest.fixture
def start(env, client, monkeypatch):
    """Starts engines in the test's namespace, and waits until the registry and their own watch have them."""
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    engines = []

    def start(name, kv_role, *, wait=True, switch=SWITCH, **options):
        # Each engine loads the plug-in as a new process would, and so gets a boot id of its own.
        KVConnectorFactory.get_connector_class, EngineArgs.create_engine_config = STOCK_LOOKUP, STOCK_CONFIG
        entry_point._extended.cache_clear()
        with mock.patch.dict(os.environ, KVREGISTRY_PLUGINS=switch):
            os.environ.setdefault("KVREGISTRY_NAME", name)
            entry_point.register()
            engine = Engine(name, kv_role, **options)
        engines.append(engine)
        if wait:
            engine.connector._publisher.registration.wait(60)
            for other in engines:
                if not other.closed and getattr(other.executor.connector, "_guard", None):
                    eventually(lambda other=other: watched(other, name) == engine.engine_id)
            if guard := engine.executor.connector._guard:
                eventually(lambda: guard.peers._own)
        return engine

    yield start
    for engine in engines:
        engine.close()


def table(engine):
    return engine.executor.connector._guard.peers.watch.table


def watched(engine, name):
    summary = table(engine).get(name)
    return summary and summary.replicas[0].engine_id


def test_the_registry_holds_what_the_side_channel_serves(start, client):
    prefill = start("p", "kv_producer")
    params = prefill.prefill()
    found = client.lookup("p")
    (worker,) = found.workers

    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = 60_000, 0
        socket.connect(f"tcp://{worker.host}:{worker.ports['side_channel']}")
        socket.send(msgspec.msgpack.encode((GET_META_MSG, 0, 0)))
        assert worker.payload == socket.recv_multipart()[0]
    assert worker.engine_id == params["remote_engine_id"] != "p"
    assert worker.kv_base_addrs == tuple(cache.data_ptr() for cache in prefill.executor.caches.values())
    assert worker.block_lens == tuple(cache[0].nbytes for cache in prefill.executor.caches.values())
    assert (found.engine.role, found.engine.connector) == ("prefill", "nixl")
    assert found.engine.model == kvregistry.Model(
        MODEL, layers=30, kv_heads=3, mla=False, hybrid=False, context_length=512
    )
    assert found.engine.kv == kvregistry.KV(
        dtype="bfloat16",
        block_size=BLOCK,
        layout="LBHNC",
        hash=prefill.worker.compat_hash,
        dtype_setting="auto",
        engine_version=vllm.__version__,
        model_path=prefill.core.vllm_config.model_config.model,
        model_dtype="bfloat16",
        attention_backend="CPU_ATTN",
        draft="none",
        hybrid_manager=True,
        sliding_window_dtype="none",
    )


@pytest.mark.parametrize(
    ("flags", "offset"),
    [
        ("-dp 8 -dpl 4 --data-parallel-start-rank 3 --data-parallel-multi-port-external-lb", 3),
        ("-dp 8 --data_parallel_size_local=4 --node-rank 1 -dpm", 2),
        ("-dp 8 --data-parallel-rank 6", None),
    ],
)
def test_the_port_of_dp_rank_6_follows_from_the_command_line(monkeypatch, flags, offset):
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", MODEL, *flags.split()])
    assert _port_offset(SimpleNamespace(data_parallel_external_lb=True, data_parallel_index=6)) == offset


def test_vllm_copies_the_agents_socket_and_the_dp_size_to_rays_actors(start):
    parallel = start("p", "kv_producer").core.vllm_config.parallel_config
    envs.disable_envs_cache()
    parallel.data_parallel_backend = "ray"  # Ray itself is not installed.
    with mock.patch.dict(os.environ, KVREGISTRY_AGENT="/a.sock", KVREGISTRY_PLUGINS=SWITCH, KVREGISTRY_TOKEN="secret"):
        launch.hand_down(parallel)
        copied = {name: os.environ[name] for name in get_env_vars_to_copy() & os.environ.keys() if "KVREGISTRY" in name}
    assert copied == {"KVREGISTRY_DRIVER_AGENT": "/a.sock", "KVREGISTRY_PLUGINS": SWITCH, "KVREGISTRY_DP_RANKS": "1"}


def test_kv_moves_under_agents_and_as_stock_while_they_hang(start, registry, client, monkeypatch):
    def start_under(agent, name, kv_role, **options):
        monkeypatch.setenv("KVREGISTRY_AGENT", agent.socket)
        return start(name, kv_role, wait=False, **options)

    with Agent(registry.url, client.namespace, "d") as of_d, Agent(registry.url, client.namespace, "p") as of_p:
        decode, prefill = start_under(of_d, "d", "kv_consumer"), start_under(of_p, "p", "kv_producer", fill=1)
        eventually(lambda: decode.peers() == {prefill.engine_id})
        assert decode.decode(prefill.prefill()) == {1}
        prefill.close()
        for agent in (of_d, of_p):
            agent.process.send_signal(signal.SIGSTOP)
        prefill = start_under(of_p, "p", "kv_producer", fill=2)
        for each in (decode, start_under(of_d, "late", "kv_consumer")):
            assert each.decode(prefill.prefill()) == {2}


def test_a_boot_id_and_a_name_that_are_handed_down_are_used(start, client, monkeypatch):
    boot_id = str(uuid.uuid4())
    monkeypatch.setenv("KVREGISTRY_BOOT_ID", boot_id)
    monkeypatch.setenv("KVREGISTRY_NAME", "handed-down")
    start("p", "kv_producer")
    assert client.engine("handed-down").boot_id == boot_id


@pytest.mark.parametrize("engine_id", [None, "p"], ids=["a default engine id", "a configured one"])
def test_kv_moves_through_the_plugin_across_a_restart_of_the_prefill(start, client, engine_id):
    decode, port = start("d", "kv_consumer", engine_id=None), None
    for fill in (1, 2):
        prefill = start("p", "kv_producer", fill=fill, port=port, engine_id=engine_id)
        eventually(lambda prefill=prefill: decode.peers() == {prefill.engine_id})
        assert decode.decode(prefill.prefill()) == {fill}
        assert [engine.warnings for engine in client.engines().engines] == [(), ()]
        port = prefill.port
        prefill.close()


if hasattr(NixlPullConnector, "checkpoint_restore"):

    def test_a_restored_checkpoint_has_a_new_engine_id_and_serves(start, client):
        decode, prefill = start("d", "kv_consumer"), start("p", "kv_producer", fill=1)
        assert decode.decode(prefill.prefill()) == {1}

        # These are the connector's steps in vllm.v1.engine.checkpoint_resources.
        scheduler_side, worker_side = prefill.connector, prefill.executor.connector
        worker_side.unregister_kv_caches()
        scheduler_side.checkpoint_prepare()
        prefill.core.vllm_config.kv_transfer_config.engine_id = "p_restored"
        worker_side.checkpoint_restore()
        scheduler_side.checkpoint_restore()
        worker_side.restore_kv_caches()
        prefill.core._set_kv_connector_handshake_metadata()

        assert prefill.engine_id.startswith("p_restored-")
        eventually(lambda: decode.peers() == {prefill.engine_id})
        prefill.executor.fill = 2
        assert decode.decode(prefill.prefill()) == {2}


def test_a_revision_on_one_side_is_a_doubt_and_serves(start, client):
    decode, prefill = start("d", "kv_consumer"), start("p", "kv_producer", fill=1, revision="abc1234")
    assert client.plan("p", "d").verdict == "doubtful"
    assert decode.decode(prefill.prefill()) == {1}


def test_no_handshake_ahead_makes_a_decoder_permute_the_kv_of_other_peers(start, client):
    decode = start("d", "kv_consumer", layout="LBNHC", permute=True)
    start("other", "kv_producer", layout="LBHNC")
    assert client.plan("other", "d").verdict == "pairs"
    alike = start("p", "kv_producer", layout="LBNHC", fill=1)
    assert eventually(decode.peers) == {alike.engine_id}
    assert decode.decode(alike.prefill()) == {1}
    assert not decode.worker.enable_permute_local_kv


def test_a_superseded_peer_is_dropped_and_refused_although_it_still_runs(start, caplog):
    caplog.set_level("INFO", "kvregistry")
    decode, old = start("d", "kv_consumer"), start("p", "kv_producer", fill=1)
    assert decode.decode(old.prefill()) == {1}
    (agent,) = decode.worker._remote_agents[old.engine_id].values()
    assert decode.worker.nixl_wrapper.check_remote_metadata(agent)

    new = start("p", "kv_producer", fill=2)
    eventually(lambda: "dropped peer" in caplog.text)  # with no step in between
    assert not decode.worker.nixl_wrapper.check_remote_metadata(agent)
    assert decode.decode(old.prefill()) == "error"
    assert decode.decode(new.prefill()) == {2}
    assert decode.peers() == {new.engine_id}


def test_a_peer_superseded_before_the_decode_engine_started_is_refused(start):
    old, new = start("p", "kv_producer", fill=1), start("p", "kv_producer", fill=2)
    decode = start("d", "kv_consumer")
    assert decode.decode(old.prefill()) == "error"
    assert decode.decode(new.prefill()) == {2}


def test_a_read_under_way_finishes_before_its_peer_is_dropped(start, client):
    decode, prefill = start("d", "kv_consumer"), start("p", "kv_producer", fill=1)
    assert decode.decode(prefill.prefill()) == {1}
    prefill.executor.fill = 3
    params = prefill.prefill()

    # The read is real; only the news of its end is held back.
    nixl = decode.worker.nixl_wrapper
    nixl.check_xfer_state = lambda handle: "PROC"
    decode.submit(params)
    decode.step()
    client.evict("p", client.engine("p").boot_id)
    eventually(lambda: decode.executor.connector._guard._pending_drops)
    assert decode.step() is None
    assert decode.peers() == {prefill.engine_id}

    del nixl.check_xfer_state
    assert decode.outcome() == {3}
    assert decode.peers() == set()


@pytest.mark.parametrize(("extra", "outcome"), [({}, "error"), ({"enforce_handshake_compat": False}, {1})])
def test_a_peer_that_only_the_registry_knows_to_be_incompatible(start, extra, outcome):
    decode = start("d", "kv_consumer", **extra)
    assert decode.decode(start("other", "kv_producer", fill=1, served_as="other-weights").prefill()) == outcome
    assert decode.decode(start("p", "kv_producer", fill=2).prefill()) == {2}


def test_an_evicted_decode_engine_still_serves_what_reaches_it(start, client):
    decode, prefill = start("d", "kv_consumer"), start("p", "kv_producer", fill=1)
    client.evict("d", client.engine("d").boot_id)
    assert decode.decode(prefill.prefill()) == {1}


def test_shutdown_ends_the_boot(start, client):
    start("p", "kv_producer").close()
    assert client.engine("p").reason == "stopped"


def test_memory_that_is_registered_again_is_published_again(start, client):
    prefill = start("p", "kv_producer")
    before = client.lookup("p")
    payload = prefill.worker.xfer_handshake_metadata
    moved = msgspec.msgpack.decode(payload.agent_metadata_bytes) | {"kv_caches_base_addr": [4096, 8192]}
    payload.agent_metadata_bytes = msgspec.msgpack.encode(moved)
    prefill.connector.set_xfer_handshake_metadata_pp_aware(*prefill.executor.get_kv_connector_handshake_metadata())
    eventually(lambda: client.lookup("p").workers[0].kv_base_addrs == (4096, 8192))
    assert client.engine("p").boot_id == before.engine.boot_id


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_engines_start_and_transfer_with_the_registry_away_and_register_later(start, own_registry, monkeypatch, how):
    monkeypatch.setenv("KVREGISTRY_SERVER", own_registry.url)
    own_registry._running.process.send_signal(how)
    decode, prefill = start("d", "kv_consumer", wait=False), start("p", "kv_producer", fill=1, wait=False)
    assert decode.decode(prefill.prefill()) == {1}
    own_registry.kill()
    own_registry.start()
    eventually(lambda: watched(decode, "p") == prefill.engine_id)


@pytest.mark.parametrize("kv_role", ["kv_producer", "kv_consumer"])
def test_whichever_step_of_start_up_fails_the_engine_is_stock_and_says_so(start, client, kv_role):
    produces = kv_role == "kv_producer"
    peer = start("peer", "kv_consumer" if produces else "kv_producer", fill=1, wait=False, switch="off")
    for number in itertools.count():
        name = f"{kv_role}-{number}"
        with FailingStep(number) as failing:
            engine = start(name, kv_role, fill=1, wait=False)
        if failing.step is None:
            break
        cause = f"runs as stock: injected into {failing.step}"
        (listed,) = eventually(lambda c=cause: [e for e in client.engines().engines if c in "".join(e.warnings)])
        # The plug-in has fixed no spec, so the agent can register the engine.
        client.register(name, spec(workerless=True), boot_id=listed.boot_id, lease=str(uuid.uuid4()))

        prefill, decode = (engine, peer) if produces else (peer, engine)
        assert (engine.engine_id, decode.decode(prefill.prefill())) == (name, {1}), failing.step
        guard = getattr(engine.executor.connector, "_guard", None)
        assert "_read_blocks_for_req" not in vars(engine.worker) or guard.peers._own is None, failing.step
        engine.close()
    print(f"measured: {number} steps")
    assert number > 20
    assert engine.connector._publisher.registration.wait(60).warnings == ()


@pytest.mark.parametrize("switch", ["on", "force"])
def test_an_untested_release_is_left_alone_unless_it_is_forced(start, client, monkeypatch, switch):
    monkeypatch.setattr(versions, "TESTED", {"nixl": {"vllm": ("0.1.0",)}})
    decode = start("d", "kv_consumer", wait=False, switch=switch)
    prefill = start("p", "kv_producer", fill=1, wait=False, switch=switch)
    assert decode.decode(prefill.prefill()) == {1}
    listed = eventually(lambda: client.engines().engines)[0]
    is_stock = vars(KVConnectorFactory)["get_connector_class"] is STOCK_LOOKUP
    has_warned = f"tested with vllm 0.1.0, not {vllm.__version__}" in "".join(listed.warnings)
    assert is_stock == has_warned == listed.provisional == (switch == "on")


@pytest.mark.parametrize(("name", "mode"), [("NixlConnector", "push"), ("MooncakeConnector", "layerwise")])
def test_another_transfer_mode_keeps_its_stock_class(start, name, mode):
    start("p", "kv_producer")
    transfer = KVTransferConfig(kv_connector=name, kv_role="kv_producer")
    transfer.kv_connector_extra_config["transfer_mode"] = mode
    assert KVConnectorFactory.get_connector_class(transfer).__module__.startswith("vllm.")


def test_hooks_that_differ_leave_the_plug_in_off_with_a_warning(start, client, monkeypatch):
    stock = NixlPullConnectorWorker._read_blocks_for_req
    monkeypatch.setattr(NixlPullConnectorWorker, "_read_blocks_for_req", lambda self, id_, m: stock(self, id_, m))
    decode, prefill = start("d", "kv_consumer", wait=False), start("p", "kv_producer", fill=1, wait=False)
    assert type(decode.connector) is type(decode.executor.connector) is NixlPullConnector
    assert decode.decode(prefill.prefill()) == {1}
    (warning,) = eventually(lambda: client.engines().engines)[0].warnings
    assert f"NixlConnector of vLLM {vllm.__version__} runs as stock" in warning
    assert "_read_blocks_for_req takes (id_, m), not (req_id, meta)" in warning


def test_a_wrong_setting_leaves_the_plug_in_off_with_a_warning(start, client, monkeypatch):
    monkeypatch.setenv("KVREGISTRY_CONNECT_AHEAD", "many")
    decode, prefill = start("d", "kv_consumer", wait=False), start("p", "kv_producer", fill=1, wait=False)
    assert decode.decode(prefill.prefill()) == {1}
    assert "KVREGISTRY_CONNECT_AHEAD is 'many'" in eventually(lambda: client.engines().engines)[0].warnings[0]


def test_both_roles_publish_their_memory(start, client):
    decode = start("d", "kv_consumer")
    (worker,) = client.lookup("d").workers
    assert worker.kv_base_addrs == tuple(cache.data_ptr() for cache in decode.executor.caches.values())


def count_handshakes(engine):
    engine.worker._nixl_handshake = mock.Mock(wraps=engine.worker._nixl_handshake)
    return engine.worker._nixl_handshake


@pytest.mark.parametrize(("limit", "on_the_path"), [("", 0), ("0", 1)], ids=["ahead", "turned off"])
def test_the_first_request_has_no_handshake_after_a_scale_up_or_a_restart(start, monkeypatch, limit, on_the_path):
    monkeypatch.setenv("KVREGISTRY_CONNECT_AHEAD", limit)
    decode = start("d", "kv_consumer")
    for fill in (1, 2):
        prefill = start("p", "kv_producer", fill=fill)
        if not on_the_path:  # with no step in between
            eventually(lambda prefill=prefill: decode.peers() == {prefill.engine_id})
        handshakes = count_handshakes(decode)
        assert decode.decode(prefill.prefill()) == {fill}
        assert handshakes.call_count == on_the_path


@pytest.mark.parametrize("both_ways", [False, True], ids=["one way", "bidirectional"])
def test_the_side_channel_is_asked_only_for_the_clock_that_vllm_needs(start, monkeypatch, caplog, both_ways):
    caplog.set_level("INFO", "kvregistry")
    monkeypatch.setenv("KVREGISTRY_CONNECT_AHEAD", "0")
    decode, prefill = start("d", "kv_consumer", bidirectional_kv_xfer=both_ways), start("p", "kv_producer", fill=1)
    needs_clock = both_ways or not vllm.__version__.startswith("0.32.")
    if not needs_clock:
        prefill.connector.connector_scheduler.shutdown()  # closes the side channel
    assert decode.decode(prefill.prefill()) == {1}
    assert f"{int(not needs_clock)} answers from the registry and {int(needs_clock)} from the side" in caplog.text


def test_a_peer_that_the_registry_does_not_know_is_reached_by_the_side_channel(start, monkeypatch, caplog):
    caplog.set_level("INFO", "kvregistry")
    decode = start("d", "kv_consumer")
    monkeypatch.setenv("KVREGISTRY_NAMESPACE", "elsewhere")
    assert decode.decode(start("p", "kv_producer", fill=1, wait=False).prefill()) == {1}
    assert "0 answers from the registry and 1 from the side channel" in caplog.text


def test_refusals_can_be_warnings(start, monkeypatch, caplog):
    monkeypatch.setenv("KVREGISTRY_REFUSALS", "warn")
    decode = start("d", "kv_consumer")
    assert decode.decode(start("other", "kv_producer", fill=1, served_as="other-weights").prefill()) == {1}
    assert "would refuse peer" in caplog.text
