"""The plug-ins' base under the real agent. test_plugins.py also runs its peers through one."""

import contextlib
import dataclasses
import os
import signal
import socket
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm_stand_ins import config, declare

import kvregistry
from agent_process import Agent
from fault_proxy import FaultProxy
from kvregistry import Invalid, Rank
from kvregistry.plugins import agent_path
from kvregistry.plugins.core import hooks, settings
from kvregistry.plugins.core.peers import NotYet, PeerRefused, Peers
from kvregistry.plugins.core.publisher import publisher_of
from kvregistry.plugins.vllm import launch
from registry_process import ROOT, Child, eventually
from samples import UndialledBoot as Boot
from samples import spec, worker


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def report(stack, *declared):
    stack.enter_context(contextlib.closing(publisher := publisher_of(*declared))).start()
    return publisher


def follow(stack, given, **options):
    peers = Peers(given, **{"side": "consumer", "by": "engine_id", "drop": lambda gone: None} | options)
    return stack.enter_context(contextlib.closing(peers))


def in_state(client, name, state):
    return eventually(lambda: [e for e in client.engines().engines if (e.name, e.state) == (name, state)])[0]


def test_the_operators_values_are_merged_and_peers_are_judged_by_them(stack, registry, client):
    flags = "--revision", "v1", "--role", "decode", "--label", "zone=a"
    agent = stack.enter_context(Agent(registry.url, client.namespace, "d", *flags))
    declared = declare(config({"labels": {"rack": "4"}}, kv_role="kv_both"), environ=agent.env)
    report(stack, *declared)
    own = in_state(client, "d", "ready")
    assert (own.model.revision, own.role, own.labels) == ("v1", "decode", {"zone": "a", "rack": "4"})
    assert (own.kv.hash, own.endpoint, len(client.lookup("d").workers)) == ("9f2c", agent.endpoint, 1)

    _, theirs, workers = declare(config({"name": "p"}, revision="v2"), "other")
    client.register("p", theirs, workers, boot_id=str(uuid.uuid4()), lease=str(uuid.uuid4()), ttl=300)
    consumer, producer = (follow(stack, declared[0], side=side) for side in ("consumer", "producer"))
    eventually(lambda: consumer.watch.find("other") and consumer._own and producer.watch.table.get("d"))
    with pytest.raises(PeerRefused, match=r"v2.*v1|v1.*v2"):
        consumer.check("other")
    assert producer._own is None


def test_a_node_has_one_lease_and_one_watch_and_fetches_a_peer_once(stack, own_registry):
    client = kvregistry.Client(own_registry.url, timeout=30)
    proxy = stack.enter_context(FaultProxy(own_registry.url))
    agent = stack.enter_context(Agent(proxy.url, "default", "d", "--ttl", "45s"))
    given, connected = settings.read(agent.env, "decode"), []
    for tp in range(4):
        report(stack, given, spec("decode", tp=4), [worker(tp=tp)])
        follow(stack, given, rank=Rank(tp=tp), connect=connected.append)
    in_state(client, "d", "ready")
    assert [rank.ttl_seconds for rank in client.ranks("d")] == [45] * 4
    assert client.status()["leases"] == 1

    Boot(client, "p", tp=4)
    eventually(lambda: len(connected) == 4)
    assert sorted(w.rank.tp for peer in connected for w in peer.workers) == [0, 1, 2, 3]
    assert (client.status()["watchers"], proxy.count("/workers|/handshake")) == (1, 1)


RANK = """
import ctypes, os, sys
from kvregistry.plugins.core import publisher, settings
from samples import spec, worker

publisher.publisher_of(settings.read(os.environ, "prefill"), spec(), [worker()]).start()
input()
"""


def rank_process(agent, code):
    path = f"{ROOT}/python/src:{ROOT}/python/tests"
    return Child("-W", "ignore", "-c", RANK + code, env=agent.env | {"PYTHONPATH": path})


@pytest.mark.slow
def test_a_native_call_that_keeps_the_gil_for_several_ttls_loses_no_lease(stack, registry, client):
    agent, states = stack.enter_context(Agent(registry.url, client.namespace, "p", "--ttl", "3s")), []
    rank = stack.enter_context(rank_process(agent, "ctypes.PyDLL(None).sleep(11); print('back', flush=True); input()"))
    in_state(client, "p", "ready")
    stack.enter_context(kvregistry.Table(client, on_change=lambda change: states.append(change.engine.state))).wait()
    rank.say("")
    assert (rank.line(), states) == ("back", ["ready"])


def test_a_rank_goes_with_its_process_although_a_forked_child_lives_on(stack, registry, client):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "p"))
    rank = stack.enter_context(rank_process(agent, "os._exit(0) if os.fork() else input()"))
    in_state(client, "p", "ready")
    rank.say("")
    assert in_state(client, "p", "incomplete").missing == (Rank(),)


def test_memory_that_is_registered_again_reaches_the_registry(stack, registry, client):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "p"))
    rank = report(stack, settings.read(agent.env, "prefill"), spec(), [worker()])
    before = in_state(client, "p", "ready")
    rank.update([worker(0x2000)])
    eventually(lambda: client.lookup("p", boot_id=before.boot_id).workers[0].kv_base_addrs == (0x2000,))


def test_an_agent_that_hangs_from_the_start_leaves_the_engine_as_stock(stack, registry, client):
    agent, p = stack.enter_context(Agent(registry.url, client.namespace, "d")), Boot(client, "p")
    agent.process.send_signal(signal.SIGSTOP)
    given = settings.read(agent.env, "decode")
    # The payload is more than the socket's buffer takes. None of these calls would return if it waited for the agent.
    rank = report(stack, given, spec("decode"), [worker(payload=bytes(1 << 20))])
    rank.update([worker(0x2000, payload=bytes(1 << 20))])
    peers = follow(stack, given)
    assert (peers.check(p.engine_id()), peers.get(p.engine_id()), peers.fetch(p.engine_id())) == (None, None, None)

    agent.process.send_signal(signal.SIGCONT)
    assert eventually(lambda: peers.get(p.engine_id())).engine.boot_id == p.id
    eventually(lambda: client.lookup("d").workers[0].kv_base_addrs == (0x2000,))


def test_with_the_agent_hung_cached_peers_stay_and_new_ones_are_met_as_stock(stack, registry, client):
    agent, p = stack.enter_context(Agent(registry.url, client.namespace, "d")), Boot(client, "p")
    given = settings.read(agent.env, "decode")
    report(stack, given, spec("decode"), [worker()])
    peers = follow(stack, given)
    eventually(lambda: peers.get(p.engine_id()))
    agent.process.send_signal(signal.SIGSTOP)
    new = Boot(client, "q").engine_id()
    assert (peers.get(p.engine_id()).engine.boot_id, peers.get(new), peers.fetch(new)) == (p.id, None, None)


def test_a_failed_start_up_in_one_process_makes_the_engine_stock_with_a_warning(stack, registry, client, monkeypatch):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "p", "--role", "decode", "--model", "m"))
    report(stack, settings.read(agent.env, "decode"), spec("decode", tp=2), [worker()])
    monkeypatch.setenv("KVREGISTRY_AGENT", agent.socket)
    with hooks.or_stock("Example 9.0"):
        hooks.require(object(), hooks.Hooks(attributes=("field",)))
    eventually(lambda: "Example 9.0 runs as stock: object.field" in "".join(in_state(client, "p", "ready").warnings))
    assert in_state(client, "p", "ready").workerless


def test_a_process_that_cannot_open_the_socket_does_not_start_its_plugin(tmp_path):
    with pytest.raises(Invalid, match="each node needs an agent"):
        settings.read({"KVREGISTRY_DRIVER_AGENT": str(tmp_path / "on another node")}, "decode")


def unreachable(client):
    return [finding for finding in client.findings().findings if finding.code == "peer_unreachable"]


def test_a_connected_peer_whose_port_stops_answering_is_a_finding_until_it_is_back(stack, registry, client):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "d", "--health-interval", "50ms"))
    given, connected = settings.read(agent.env, "decode"), []
    report(stack, given, spec("decode"), [worker()])
    follow(stack, given, connect=connected.append)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        host, number = port.getsockname()
        keeper = stack.enter_context(socket.socket())  # It keeps the number ours while port does not listen.
        for each in (port, keeper):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind((host, number))
        port.listen()
        port.settimeout(60)
        Boot(client, "p").publish(host=host, ports={"zmq": number})
        for _ in range(4):
            port.accept()[0].close()
        assert (bool(connected), unreachable(client)) == (True, [])
    (finding,) = eventually(lambda: unreachable(client))
    assert (finding.severity, finding.producer, finding.consumer) == ("critical", "p", "d")
    assert finding.detail.startswith(f"d cannot reach p: dial tcp {host}:{number}")
    assert [engine.state for engine in client.engines().engines] == ["ready", "ready"]
    keeper.listen(1024)
    eventually(lambda: not unreachable(client))


def test_a_peer_whose_handshake_keeps_failing_is_a_finding_until_one_succeeds(stack, registry, client):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "d"))
    given, tries = settings.read(agent.env, "decode"), []
    errors = {"broken": OSError("no route on mlx5_0"), "later": NotYet("asleep"), "starting": OSError("not up yet")}

    def connect(peer):
        tries.append(peer.engine.name)
        if peer.engine.name in errors:
            raise errors[peer.engine.name]

    boots = {name: Boot(client, name) for name in (*errors, "good")}
    boots["starting"].publish(ready=False)
    report(stack, given, spec("decode"), [worker()])
    follow(stack, given, connect=connect)
    eventually(lambda: min(map(tries.count, errors)) >= 3)
    del errors["starting"]
    boots["starting"].publish()
    (finding,) = eventually(lambda: unreachable(client))
    assert (finding.severity, finding.detail) == (
        "warning",
        "d cannot reach broken: the handshake fails: no route on mlx5_0",
    )
    del errors["broken"]
    eventually(lambda: not unreachable(client))


def dp_engine(agent, index, ranks, **parallel):
    engine = config(engine_id=f"e_dp{index}", data_parallel_index=index, **parallel)
    return declare(engine, f"e_dp{index}", environ=agent.env | {launch.DP_RANKS: ranks})


@pytest.mark.parametrize("first", [0, 4], ids=["internal balancing", "hybrid balancing"])
def test_dp_ranks_behind_one_endpoint_are_one_engine(stack, registry, client, first):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "p"))
    for dp in (1, 0):
        report(
            stack, *dp_engine(agent, first + dp, "2", data_parallel_rank_local=dp, data_parallel_hybrid_lb=first > 0)
        )
    own = in_state(client, "p", "ready")
    assert (own.parallel.dp, own.parallel.dp_offset, len(client.engines().engines)) == (2, 0, 1)
    assert [replica.engine_id for replica in own.replicas] == [f"e_dp{first}", f"e_dp{first + 1}"]
    with pytest.raises(Invalid, match="DP rank 1 is not among the 0"):
        dp_engine(agent, 1, "")


def test_dp_ranks_with_ports_of_their_own_are_several_engines(stack, registry, client, monkeypatch):
    agent, followers = stack.enter_context(Agent(registry.url, client.namespace, "p")), []
    monkeypatch.setattr(
        "kvregistry.plugins.vllm.config._port_offset", lambda parallel: parallel.data_parallel_index - 6
    )
    for index in (6, 7):
        declared = dp_engine(agent, index, "1", data_parallel_external_lb=True)
        report(stack, *declared)
        followers.append(follow(stack, declared[0], side="producer"))
    found = [eventually(lambda peers=peers: peers._own) for peers in followers]
    port = int(agent.endpoint.rpartition(":")[2])
    assert [(e.name, e.endpoint, e.parallel.dp) for e in found] == [
        ("p-dp6", f"http://127.0.0.1:{port}", 1),
        ("p-dp7", f"http://127.0.0.1:{port + 1}", 1),
    ]


def test_a_switch_of_role_is_a_new_boot_whose_peers_are_of_the_other_role(stack, registry, client):
    agent = stack.enter_context(Agent(registry.url, client.namespace, "own"))
    given, p, d = settings.read(agent.env, "decode"), Boot(client, "p"), Boot(client, "d", role="decode")
    boots = []
    for switches, role, side, peer in ((0, "decode", "consumer", p), (1, "prefill", "producer", d)):
        given = dataclasses.replace(given, switches=switches)
        with contextlib.ExitStack() as until_the_switch:
            report(until_the_switch, given, spec(role), [worker()])
            follow(until_the_switch, given, side=side, connect=(connected := []).append)
            assert eventually(lambda connected=connected: connected)[0].engine.boot_id == peer.id
            boots.append(client.engine("own"))
    assert ([boot.role for boot in boots], len({boot.boot_id for boot in boots})) == (["decode", "prefill"], 2)


@pytest.mark.parametrize(
    ("lb", "ranks"), [({}, "8"), ({"data_parallel_hybrid_lb": True}, "2"), ({"data_parallel_external_lb": True}, "1")]
)
def test_rays_actors_are_handed_the_socket_and_the_dp_size_and_no_token(lb, ranks):
    parallel = vars(config().parallel_config) | {"data_parallel_size": 8, "data_parallel_size_local": 2} | lb
    given = {"KVREGISTRY_AGENT": "/a.sock", "KVREGISTRY_PLUGINS": "on", "KVREGISTRY_TOKEN": "secret", "THEIRS": "1"}
    with mock.patch.dict(os.environ, given, VLLM_RAY_EXTRA_ENV_VARS_TO_COPY="THEIRS"):
        launch.hand_down(SimpleNamespace(**parallel, data_parallel_backend="ray", use_ray=False))
        names = os.environ["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"].split(",")
        actor = {name: os.environ[name] for name in names if name in os.environ}
    assert actor == {
        "THEIRS": "1",
        "KVREGISTRY_PLUGINS": "on",
        "KVREGISTRY_DRIVER_AGENT": "/a.sock",
        launch.DP_RANKS: ranks,
    }
    assert (agent_path(actor), agent_path(actor | {"KVREGISTRY_AGENT": "/own.sock"})) == ("/a.sock", "/own.sock")
