"""The base that all plug-ins share, against a real registry: directly, and through a real agent."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import threading
import uuid

import pytest

import kvregistry
from agent_process import Agent
from kvregistry import HostPort, Invalid, Rank, plugins
from kvregistry._subscription import Neighbours
from kvregistry.plugins.core import hooks, settings
from kvregistry.plugins.core.peers import PeerRefused, Peers
from kvregistry.plugins.core.publisher import Publisher, publisher_of
from kvregistry.plugins.core.watch import PeerWatch
from registry_process import SOURCE, Child, eventually
from samples import UndialledBoot as Boot
from samples import spec, worker

BOOTSTRAP = {"bootstrap": HostPort("192.0.2.10", 8998)}


class Connector:
    """Stands in for a connector of the engine named "own", and records what it is told."""

    def __init__(
        self, stack, url, client, side="consumer", by="engine_id", connect=None, tp=1, unique_keys=False, **given
    ):
        """With the registry's URL, it runs under an agent, unless the test gives its boot."""
        role = "decode" if side == "consumer" else "prefill"
        is_whole = "boot" not in given
        if url and is_whole:
            agent = stack.enter_context(Agent(url, client.namespace, "own"))
            own, client = settings.Settings(role=role, agent=agent.socket, **given), None
            report = publisher_of(own, spec(role, tp), [worker(tp=rank, host="192.0.2.20") for rank in range(tp)])
            stack.enter_context(contextlib.closing(report)).start()
        else:
            self.boot = given.pop("boot", None) or Boot(client, "own", role=role, tp=tp)
            own = settings.Settings(name="own", role=role, boot_id=given.pop("boot_id", self.boot.id), **given)
        self.dropped, self.connected = [], []
        self.peers = Peers(
            own,
            side=side,
            by=by,
            rank=Rank(tp=tp - 1),
            drop=self.dropped.append,
            connect=connect or self.connected.append,
            unique_keys=unique_keys,
            client=client,
        )
        stack.callback(self.peers.close)
        eventually(lambda: self.peers.watch.table.settled and (self.peers._own or not is_whole))

    def sees(self, key):
        return eventually(lambda: self.peers.watch.find(key))


@pytest.fixture(params=["directly", "through an agent"])
def connector(request):
    def connector(client, **options):
        url = client._transport.servers[0].url if request.param == "through an agent" else None
        return Connector(stack, url, client, **options)

    with contextlib.ExitStack() as stack:
        yield connector


@pytest.mark.parametrize("switch", ["", "off", "yes"])
def test_the_entry_point_imports_nothing_more_unless_it_is_asked_for(switch):
    code = (
        "import sys, kvregistry.plugins.vllm as entry; before = set(sys.modules); entry.register(); "
        "assert set(sys.modules) == before and 'kvregistry.plugins.core.peers' not in before"
    )
    env = {"PYTHONPATH": str(SOURCE), "KVREGISTRY_PLUGINS": switch}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def test_on_an_untested_release_the_entry_points_import_nothing_of_the_engine(client, env):
    code = """if True:
        import sys, types, kvregistry.plugins.sglang, kvregistry.plugins.vllm
        for name in ("vllm", "sglang"):
            sys.modules[name] = types.SimpleNamespace(__version__="9.0.0")
            getattr(kvregistry.plugins, name).register()
        input()
    """
    with Child("-c", code, env=env | {"KVREGISTRY_PLUGINS": "on", "KVREGISTRY_NAME": "p"}):
        (engine,) = eventually(lambda: [e for e in client.engines().engines if len(e.warnings) == 2])
    assert engine.provisional
    for warning in engine.warnings:
        assert re.search(r"9\.0\.0 runs as stock: it was tested with .*, not 9\.0\.0", warning)


def test_the_first_process_makes_the_boot_id_that_no_agent_gave(monkeypatch):
    monkeypatch.setenv("KVREGISTRY_PLUGINS", "On")
    monkeypatch.setenv("KVREGISTRY_BOOT_ID", "")
    assert plugins.activate()
    made = uuid.UUID(os.environ["KVREGISTRY_BOOT_ID"])
    assert plugins.activate()
    assert os.environ["KVREGISTRY_BOOT_ID"] == str(made)


@pytest.mark.parametrize(
    ("variable", "value"), [("REFUSALS", "no"), ("CONNECT_AHEAD", "-1"), ("CONNECT_CONCURRENCY", "0")]
)
def test_a_wrong_setting_is_named(variable, value):
    with pytest.raises(Invalid, match=f"KVREGISTRY_{variable} is '{value}'"):
        settings.read({"KVREGISTRY_NAME": "p", f"KVREGISTRY_{variable}": value}, "prefill")


def test_hooks_that_differ_become_a_warning_and_leave_the_spec_to_the_agent(client, env, monkeypatch, caplog):
    boot_id = str(uuid.uuid4())
    for key, value in (env | {"KVREGISTRY_NAME": "p", "KVREGISTRY_BOOT_ID": boot_id}).items():
        monkeypatch.setenv(key, value)
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    with hooks.or_stock("Example 9.0"):
        hooks.require(object(), hooks.Hooks(attributes=tuple(f"field_{i}" for i in range(40))))
    (warning,) = eventually(lambda: client.engines().engines)[0].warnings
    assert "Example 9.0 runs as stock: object.field_0 is missing" in warning
    assert warning in caplog.text

    engine = client.register("p", spec(workerless=True), boot_id=boot_id, lease=str(uuid.uuid4())).engine
    assert (engine.state, engine.warnings) == ("ready", (warning,))
    at_exit.pop()()


def test_ranks_that_publish_for_themselves_make_one_engine(client):
    given = settings.Settings(name="p", role="prefill", boot_id=str(uuid.uuid4()))
    ranks = [Publisher(client, given, spec(tp=2), [worker(0x1000 + tp, tp)]) for tp in range(2)]
    for rank in ranks:
        rank.start()
    assert [w.kv_base_addrs for w in client.lookup("p", wait=30).workers] == [(0x1000,), (0x1001,)]
    for rank in ranks:
        rank.close()
    assert client.engine("p").reason == "stopped"


def test_a_miss_is_fetched_in_the_background_and_has_the_askers_share(client, connector):
    d = connector(client, tp=2, connect_ahead=0)
    key = Boot(client, "p", tp=4, dp=2).engine_id(dp=1)
    assert d.peers.get(key) is None
    peer = eventually(lambda: d.peers.get(key))
    assert [(w.rank, w.kv_base_addrs) for w in peer.workers] == [(Rank(dp=1, tp=t), (0x1000 + t,)) for t in (2, 3)]
    assert (d.peers.fetch("unknown"), d.connected) == (None, [])


def test_a_bootstrap_address_takes_the_dp_rank_from_the_caller_and_passes_to_a_successor(client, connector):
    d, key = connector(client, by="bootstrap"), "192.0.2.10:8998"
    old = Boot(client, "p", dp=2, **BOOTSTRAP)
    assert d.peers.fetch(key, dp=1).workers[0].rank == Rank(dp=1)
    assert d.peers.fetch(key) is None
    eventually(lambda: sorted(peer.dp for peer in d.connected) == [0, 1])
    old.stop("crashed")
    assert eventually(lambda: d.dropped)[0].for_good
    with pytest.raises(PeerRefused, match=f"{key}: crashed: boot {old.id} of p"):
        d.peers.check(key)
    Boot(client, "p", 0x2000, **BOOTSTRAP)
    d.sees(key)
    assert d.peers.fetch(key).workers[0].kv_base_addrs == (0x2000,)


def test_a_producer_knows_any_rank_of_a_consumer_by_its_port(client, connector):
    p = connector(client, side="producer", by="rpc", connect_ahead=0)
    workers = [dataclasses.replace(worker(0x1000 + tp, tp), ports={"rpc": 7000 + tp}) for tp in range(2)]
    lease = str(uuid.uuid4())
    client.register("d", spec("decode", tp=2), workers, boot_id=str(uuid.uuid4()), lease=lease, ttl=300)
    p.sees("192.0.2.10:7000")
    assert len(p.peers.fetch("192.0.2.10:7001").workers) == 2
    client.release(lease)
    eventually(lambda: [gone.key for gone in p.dropped] == ["192.0.2.10:7000", "192.0.2.10:7001"])


@pytest.mark.parametrize("refuse", [True, False])
def test_an_incompatible_peer_is_refused_without_the_network_or_only_logged(client, connector, caplog, refuse):
    d = connector(client, refuse=refuse)
    key = Boot(client, "p", model="b968826").engine_id()
    d.sees(key)
    if refuse:
        with pytest.raises(PeerRefused, match=r"p is incompatible: model_mismatch.*b968826"):
            d.peers.check(key)
    else:
        assert (d.peers.get(key), d.peers.fetch(key)) == (None, None)
        assert caplog.text.count("b968826") == 1
    good = Boot(client, "q").engine_id()
    assert [peer.key for peer in eventually(lambda: d.connected)] == [good]


def test_a_doubtful_peer_is_served_but_not_connected_ahead(client, connector):
    d = connector(client)
    doubtful, good = Boot(client, "p", revision="abc1234"), Boot(client, "q").engine_id()
    assert [peer.key for peer in eventually(lambda: d.connected)] == [good]
    assert d.peers.fetch(doubtful.engine_id()).engine.boot_id == doubtful.id


@pytest.mark.parametrize("cause", ["a rank is missing", "the agent has registered it", "the agent has a new boot"])
def test_nothing_is_given_refused_or_dropped_unless_every_rank_has_started(client, connector, cause):
    own = {
        "a rank is missing": lambda: {"boot": Boot(client, "own", role="decode", tp=2, ranks=[0])},
        "the agent has registered it": lambda: {"boot": Boot(client, "own", role="decode", workerless=True)},
        "the agent has a new boot": lambda: {"boot": Boot(client, "own", role="decode"), "boot_id": str(uuid.uuid4())},
    }
    d = connector(client, unique_keys=True, **own[cause]())
    boots = [Boot(client, "p"), Boot(client, "p"), Boot(client, "unlike", model="other")]
    d.sees(boots[-1].engine_id())
    assert [(d.peers.get(boot.engine_id()), d.peers.fetch(boot.engine_id())) for boot in boots] == [(None, None)] * 3
    assert (d.dropped, d.connected) == ([], [])


def test_the_last_rank_to_start_turns_the_others_on(client, connector):
    d, p = connector(client, boot=Boot(client, "own", role="decode", tp=2, ranks=[0])), Boot(client, "p")
    d.sees(p.engine_id())
    d.boot.publish()
    assert [peer.key for peer in eventually(lambda: d.connected)] == [p.engine_id()]


@pytest.mark.parametrize("survivor", [0, 1], ids=["the first", "the second"])
def test_of_two_engines_that_declare_one_address_the_survivor_serves(client, connector, survivor):
    d, key = connector(client, by="bootstrap"), "192.0.2.10:8998"
    boots = [Boot(client, name, **BOOTSTRAP) for name in ("first", "second")]
    eventually(lambda: d.dropped)
    assert d.peers.fetch(key) is None
    d.connected.clear()

    boots[1 - survivor].stop()
    eventually(lambda: boots[survivor].id in [peer.engine.boot_id for peer in d.connected])
    assert d.peers.fetch(key).engine.boot_id == boots[survivor].id
    assert not any(gone.for_good for gone in d.dropped)
    boots[survivor].stop()
    eventually(lambda: d.dropped[-1].for_good)
    with pytest.raises(PeerRefused, match="stopped"):
        d.peers.check(key)


def test_an_address_that_an_expired_engine_may_still_have_is_not_refused(client, connector):
    d, key = connector(client, by="bootstrap"), "192.0.2.10:8998"
    Boot(client, "cut-off", ttl=2, **BOOTSTRAP)
    eventually(lambda: d.dropped)
    second = Boot(client, "second", **BOOTSTRAP)
    d.sees(key)
    second.stop()
    eventually(lambda: len(d.dropped) == 2)
    assert d.peers.get(key) is None


def test_a_dead_address_is_refused_only_until_an_unregistered_engine_could_have_it(client, connector, monkeypatch):
    d, key = connector(client, by="bootstrap"), "192.0.2.10:8998"
    p = Boot(client, "p", **BOOTSTRAP)
    d.sees(key)
    p.stop()
    eventually(lambda: d.peers.ended(key))
    monkeypatch.setattr("kvregistry.plugins.core.peers._REUSABLE_KEY_SECONDS", 0)
    assert d.peers.get(key) is None


def test_a_dead_peer_is_refused_after_the_fleet_has_been_larger_than_the_watch(client, connector):
    d = connector(client, connect_ahead=0)
    fleet = [Boot(client, f"p-{i}") for i in range(70)]
    eventually(lambda: not d.peers.watch.table.has_all_neighbours)
    for boot in fleet[:-1]:
        boot.stop()
    key = fleet[-1].engine_id()
    d.sees(key)  # The watch was full when this one came.
    fleet[-1].stop("crashed")
    eventually(lambda: d.peers.ended(key))
    with pytest.raises(PeerRefused, match="crashed"):
        d.peers.check(key)


def test_a_drop_waits_for_transfers_and_the_successors_handshake_for_the_drop(client, connector):
    d, key = connector(client, by="bootstrap"), "192.0.2.10:8998"
    Boot(client, "p", **BOOTSTRAP)
    eventually(lambda: d.connected)
    release = d.peers.hold(key)
    new = Boot(client, "p", **BOOTSTRAP)
    eventually(lambda: d.sees(key).engine.boot_id == new.id)
    d.peers.hold(key)
    assert (d.dropped, len(d.connected)) == ([], 1)
    release()
    release()
    eventually(lambda: d.connected[-1].engine.boot_id == new.id)
    assert len(d.dropped) == 1


def test_memory_that_is_registered_again_is_dropped_and_connected_again(client, connector):
    d, p = connector(client), Boot(client, "p")
    eventually(lambda: d.connected)
    p.publish(0x2000)
    eventually(lambda: d.connected[-1].workers[0].kv_base_addrs == (0x2000,))
    assert [gone.for_good for gone in d.dropped] == [False]


def test_connecting_ahead_is_bounded_in_number_and_concurrency(client, connector):
    entered, go = [], threading.Event()
    d = connector(client, connect=lambda peer: (entered.append(peer.engine.name), go.wait(60)), connect_ahead=3)
    boots = {name: Boot(client, name) for name in "abcde"}
    d.sees(boots["e"].engine_id())
    eventually(lambda: len(entered) == 2)
    assert d.peers.fetch(boots["e"].engine_id()) and len(entered) == 2
    go.set()
    eventually(lambda: len(entered) == 3)
    assert d.peers.fetch(boots["d"].engine_id()) and len(entered) == 3
    boots[entered[0]].stop()
    eventually(lambda: len(entered) == 4)


def test_a_handshake_ahead_that_fails_is_tried_again(client, connector, caplog):
    tries = []
    connector(client, connect=lambda peer: (tries.append(peer), 1 / (len(tries) - 1)))
    Boot(client, "p")
    eventually(lambda: len(tries) == 2)
    assert "of p: division by zero" in caplog.text


@pytest.mark.parametrize("unique_keys", [True, False])
def test_with_the_registry_away_the_cache_answers_and_only_unique_keys_stay_refused(
    own_registry, connector, unique_keys
):
    client = kvregistry.Client(own_registry.url, timeout=30)
    d = connector(client, unique_keys=unique_keys)
    old, new = Boot(client, "p"), Boot(client, "p")
    eventually(lambda: new.engine_id() in [peer.key for peer in d.connected])
    own_registry.kill()
    eventually(lambda: d.peers.watch.table.error)
    assert d.peers.fetch(new.engine_id()).engine.boot_id == new.id
    assert d.peers.fetch("unknown") is None
    if unique_keys:
        with pytest.raises(PeerRefused, match="superseded"):
            d.peers.get(old.engine_id())
    else:
        assert d.peers.get(old.engine_id()) is None


def test_only_the_last_ended_keys_are_remembered(client):
    gone = []
    watch = PeerWatch(client, "engine_id", gone.append, lambda _: None, remember=2)
    try:
        watch.table.start(Neighbours("own", "prefill", 64))
        watch.table.wait(timeout=60)
        keys = [Boot(client, "p").engine_id() for _ in range(5)]
        eventually(lambda: len(gone) == 4)
        assert [key for key in keys if watch.ended(key)] == keys[2:4]
    finally:
        watch.close()


@pytest.mark.parametrize("end", ["superseded", "crashed"])
def test_a_rank_whose_boot_ends_before_its_key_is_learned_is_reported_as_gone(client, end):
    peer, gone = Boot(client, "p"), []
    watch = PeerWatch(client, "rpc", gone.append, lambda _: None)
    try:
        watch.table.start(Neighbours("own", "prefill", 64))
        engine = watch.cache.lookup("p").engine
        Boot(client, "p") if end == "superseded" else peer.stop(end)
        eventually(lambda: gone)
        watch.learn(engine, [worker(dp=1, ports={"rpc": 5601})])
        assert [(each.key, each.for_good) for each in eventually(lambda: gone[1:])] == [("192.0.2.10:5601", True)]
        assert watch.ended("192.0.2.10:5601").startswith(end)
    finally:
        watch.close()


def test_in_a_large_fleet_a_worker_follows_a_few_peers_and_those_that_it_meets(client, connector):
    fleet = {f"p-{i}": Boot(client, f"p-{i}") for i in range(100)}
    unlike = Boot(client, "unlike", model="other")
    d = connector(client, connect_ahead=0)
    watch = d.peers.watch
    assert len(watch.table.ready("prefill", "m")) == 64
    d.sees(unlike.engine_id())
    with pytest.raises(PeerRefused, match="incompatible"):
        d.peers.check(unlike.engine_id())

    stranger = next(boot for name, boot in fleet.items() if watch.table.get(name) is None)
    assert d.peers.fetch(stranger.engine_id()).engine.boot_id == stranger.id
    d.sees(stranger.engine_id())
    stranger.stop("crashed")
    assert eventually(lambda: d.dropped)[0].key == stranger.engine_id()
    # Its key may have passed to an engine that the watch leaves out, so only the side channel can tell.
    d.peers.check(stranger.engine_id())

    fleet[watch.table.ready("prefill", "m")[0].name].stop()
    d.sees(Boot(client, "new").engine_id())
