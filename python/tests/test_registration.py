import os
import queue
import shutil
import time
import uuid

import pytest

import kvregistry as k
from fault_proxy import FaultProxy
from registry_process import Child, eventually
from samples import Boot, spec, worker


def registration(client, name="p", **options):
    return k.Registration(client, name, spec(), [worker()], **({"start_wait": 60} | options))


def address(client, name="p"):
    return client.lookup(name).workers[0].kv_base_addrs[0]


def state(client, name="p"):
    return next((e.state for e in client.engines(state="all").engines if e.name == name), None)


@pytest.fixture
def downs(client):
    """Every boot that a watcher has seen go down."""
    seen = []
    with k.Table(client, on_change=lambda c: c.engine.state == "down" and seen.append(c.engine)) as table:
        table.wait(timeout=60)
        yield seen


@pytest.mark.parametrize(
    ("raised", "reason"),
    [(KeyboardInterrupt(), "stopped"), (SystemExit(0), "stopped"), (SystemExit(1), "crashed"), (OSError(), "crashed")],
)
def test_leaving_the_block_says_why(client, raised, reason):
    with pytest.raises(type(raised)), registration(client) as own:
        assert client.engine("p").boot_id == own.boot_id
        raise raised
    assert client.engine("p").reason == reason


def test_processes_share_the_boot_that_the_environment_names(client, monkeypatch):
    boot_id = uuid.uuid4().hex.upper()
    monkeypatch.setenv("KVREGISTRY_BOOT_ID", boot_id)
    first, second = (k.Registration(client, "p", spec(tp=2), [worker(tp=tp)], start_wait=60) for tp in range(2))
    with first, second:
        assert (second.engine.state, second.engine.boot_id) == ("ready", str(uuid.UUID(boot_id)))
    monkeypatch.setenv("KVREGISTRY_BOOT_ID", "boot-1")
    with pytest.raises(k.Invalid, match="KVREGISTRY_BOOT_ID is 'boot-1'"):
        registration(client)


def test_a_refusal_at_the_start_raises(client):
    with (
        pytest.raises(k.Invalid, match="host"),
        k.Registration(client, "p", spec(), [worker(host="::")], start_wait=60),
    ):
        pass


def test_it_starts_and_takes_updates_while_the_registry_is_away(client, proxy, proxied):
    proxy.go_away()
    with registration(proxied, start_wait=0.1) as own:
        own.update(workers=[worker(0x2000)], ready=False)
        with pytest.raises(k.Unavailable):
            own.wait(0.1)
        proxy.come_back()
        assert own.wait(60).state == "unready"
        assert (address(client), own.error) == (0x2000, None)


def test_a_hung_publication_blocks_neither_updates_nor_renewals(client, proxy, proxied):
    with registration(proxied, ttl=4) as own:
        with proxy.hold_requests("PUT") as gate:
            own.update(workers=[worker(0x2000)])
            gate.await_catch()
            own.update(workers=[worker(0x3000)])
            renewals = proxy.count("renew")
            eventually(lambda: proxy.count("renew") >= renewals + 2, 20)
            assert address(client) == 0x1000
        own.wait(60)
        assert address(client) == 0x3000


@pytest.mark.parametrize("bad", [worker(host="0.0.0.0"), worker(ports={"rpc": object()})])
def test_a_refused_update_keeps_the_last_good_one(client, bad):
    with registration(client) as own:
        own.update(workers=[bad])
        with pytest.raises(k.Invalid):
            own.wait(60)
        eventually(lambda: own.error)
        own.update(ready=False)
        assert (own.wait(60).state, address(client)) == ("unready", 0x1000)


def test_a_refusal_is_told_only_once_the_workers_are_back(client, monkeypatch):
    with registration(client) as own:
        revert = own._revert
        monkeypatch.setattr(own, "_revert", lambda *args: (time.sleep(0.2), revert(*args)))
        own.update(workers=[worker(host="0.0.0.0")])
        with pytest.raises(k.Invalid):
            own.wait(60)
        own.update(ready=False)
        assert own.wait(60).state == "unready"


def test_an_update_does_not_inherit_the_refusal_of_the_one_it_replaces(client, monkeypatch):
    with registration(client) as own:
        register = client.register

        def overtaken(*args, **options):
            monkeypatch.setattr(client, "register", register)
            own.update(workers=[worker()], ready=False)
            return register(*args, **options)

        monkeypatch.setattr(client, "register", overtaken)
        own.update(workers=[worker(host="0.0.0.0")])
        assert (own.wait(60).state, own.error) == ("unready", None)


def test_a_superseded_boot_is_told_once_and_leaves_its_successor_alone(client):
    ends = queue.SimpleQueue()
    with registration(client, ttl=2, on_end=ends.put) as own:
        successor = Boot(client, "p", 0x2000)
        assert ends.get(timeout=60).current_boot_id == successor.id
        assert own.ended
        with pytest.raises(k.Superseded):
            own.wait()
    assert (state(client), address(client), ends.empty()) == ("ready", 0x2000, True)


def test_a_rank_conflict_is_retried_until_the_rank_is_free(client):
    holder = Boot(client, "p", tp=2)
    with k.Registration(client, "p", holder.spec, [worker(0x2000, tp=1)], boot_id=holder.id, start_wait=0) as own:
        eventually(lambda: isinstance(own.error, k.RankConflict))
        holder.publish(ranks=[0])
        assert own.wait(60).state == "ready"


def test_a_lost_lease_is_published_again_under_the_same_boot(client, proxy, proxied):
    with registration(proxied, ttl=2) as own:
        before = own.engine
        proxy.go_away()
        eventually(lambda: state(client) == "down")
        proxy.come_back()
        after = client.lookup("p", wait=60).engine
        assert (after.boot_id, after.generation, after.version) == (before.boot_id, before.generation, before.version)


def test_an_update_that_a_restore_undid_is_published_again(own_registry, tmp_path):
    client = k.Client(own_registry.url)
    with registration(client, ttl=60) as own:
        own_registry.stop()
        shutil.copytree(own_registry.data_dir, tmp_path / "backup")
        own_registry.start()
        own.update(workers=[worker(0x2000)])
        own.wait(60)
        own_registry.kill()
        own_registry.data_dir = tmp_path / "backup"
        own_registry.start()
        eventually(lambda: client.lookup("p", wait=30).workers[0].kv_base_addrs == (0x2000,))


@pytest.mark.parametrize("wiped", [False, True])
@pytest.mark.slow
def test_an_outage_of_three_ttls_costs_nothing(own_registry, wiped):
    client = k.Client(own_registry.url)
    changes, drops = [], []
    with (
        registration(client, ttl=3) as own,
        k.Table(client, on_change=changes.append) as table,
        k.PeerCache(client, on_drop=drops.append) as peers,
    ):
        table.wait(table.ready, 60)
        before = peers.lookup("p")
        own_registry.kill()
        time.sleep(9)  # the outage must outlast the leases, and a dead registry gives no signal
        assert (table.ready(), table.settled, own.ended) == ([before.engine], False, False)
        assert peers.lookup("p") is before
        with pytest.raises(k.Unavailable):
            peers.lookup("other")
        if wiped:
            shutil.rmtree(own_registry.data_dir)
        own_registry.start(settle="5s")
        table.wait(lambda: table.settled, 60)
        peers.table.wait(lambda: peers.table.settled, 60)
        after = client.engine("p")
        assert (after.state, after.boot_id, after.generation) == ("ready", own.boot_id, before.engine.generation)
        assert ([c for c in changes if c.engine.state != "ready"], drops) == ([], [])


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.slow
def test_a_hung_renewal_does_not_cost_the_lease(registry, client, proxy, downs, replicas):
    """One renewal hangs on the only replica, or every renewal hangs on the first of two."""
    with FaultProxy(registry.url) as other:
        own_client = k.Client([proxy.url, other.url][:replicas], namespace=client.namespace, timeout=30)
        with registration(own_client, ttl=5), proxy.hold_requests("renew", once=replicas == 1) as gate:
            gate.await_catch()
            # A later lease that nobody renews: once it has expired, an unrenewed p would have too.
            Boot(client, "control", ttl=5)
            eventually(lambda: downs)
            assert (state(client), [engine.name for engine in downs]) == ("ready", ["control"])
        assert proxy.count("PUT") + other.count("PUT") == 1


ENGINE = """
import ctypes, os, sys, time
import kvregistry as k

def register(name, ttl):
    spec = k.Spec(role="prefill", model=k.Model("m"))
    workers = [k.Worker(host="192.0.2.10", ports={"rpc": 1})]
    return k.Registration(k.Client(), name, spec, workers, ttl=ttl, start_wait=60)

def hold_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # a PyDLL's functions run with the GIL held
"""


@pytest.mark.slow
def test_the_lease_holds_whatever_the_main_thread_does_for_20_seconds(client, env, downs):
    work = {
        "idle": (2, "time.sleep(20)"),
        "python-loop": (5, "while time.monotonic() < end: pass"),
        "gil-in-stretches": (10, "while time.monotonic() < end: hold_gil(2)"),
        "gil-in-one-stretch": (30, "hold_gil(20)"),
    }
    script = "with register({!r}, {}):\n end = time.monotonic() + 20\n {}\n print(flush=True)\n input()"
    children = [Child("-c", ENGINE + script.format(name, *job), env=env) for name, job in work.items()]
    try:
        for child in children:
            child.line()
        assert (downs, len(client.engines(state="ready").engines)) == ([], len(work))
    finally:
        for child in children:
            child.kill()


def test_a_gil_held_past_the_ttl_loses_the_lease_but_not_the_boot(client, env, downs):
    # The child reads a byte with the GIL held, so the stretch lasts until the test has seen the lease lapse.
    script = ENGINE + "with register('p', 2):\n ctypes.PyDLL(None).getchar()\n time.sleep(120)"
    with Child("-c", script, env=env) as child:
        lapsed = eventually(lambda: downs)[0]
        child.say("")
        back = client.lookup("p", wait=60).engine
        assert (lapsed.reason, back.boot_id, back.generation) == ("expired", lapsed.boot_id, lapsed.generation)


def test_a_forked_child_neither_releases_nor_renews(client, env):
    script = """
with register("p", 2) as own:
    if os.fork() == 0:
        try:
            own.update(ready=False)
        except RuntimeError:
            sys.exit(7)  # leaves the with block, which in the parent would mean a crash
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if os.fork() == 0:
        with register("child", 2):
            print(os.getpid(), flush=True)
            sys.stdin.read()
        os._exit(0)
    time.sleep(120)
"""
    with Child("-W", "ignore", "-c", ENGINE + script, env=env) as parent:
        assert parent.line() == "7"
        child = int(parent.line())
        assert client.lookup("p", wait=30).engine.state == "ready"
        parent.process.kill()
        eventually(lambda: client.engine("p").reason == "expired")
        os.kill(child, 0)
        assert client.lookup("child", wait=30).engine.state == "ready"


def test_closing_with_the_registry_away_does_not_raise(proxy, proxied, caplog):
    with registration(proxied) as own:
        proxy.go_away()
    assert "could not release" in caplog.text
    with pytest.raises(RuntimeError, match="closed"):
        own.update(ready=False)


def test_an_older_process_that_comes_late_waits_for_its_successor(client):
    older = registration(client)
    time.sleep(0.7)  # the registry allows half a second between two clocks
    with registration(client) as successor:
        older.start()
        eventually(lambda: isinstance(older.error, k.RankConflict))
        assert client.engine("p").boot_id == successor.boot_id
    eventually(lambda: client.engine("p").boot_id == older.boot_id)
    older.close()


def test_a_drain_and_a_cordon_outlive_a_wipe(own_registry):
    client = k.Client(own_registry.url)
    with registration(client, ttl=2) as own:
        client.drain("p", reason="slow GPU")
        client.cordon(worker().host, reason="new driver")
        own.update(ready=True)
        own.wait(60)
        own_registry.kill()
        shutil.rmtree(own_registry.data_dir)
        own_registry.start()
        eventually(lambda: state(client))
        back = client.engine("p")
        assert (back.state, back.drain.reason, back.cordon.reason) == ("draining", "slow GPU", "new driver")


@pytest.mark.slow
def test_a_slow_replica_keeps_its_connection_and_gets_one_renewal_at_a_time(client, proxy):
    with registration(k.Client(proxy.url, namespace=client.namespace), ttl=10) as own:
        with proxy.hold_replies("renew", once=True) as gate:
            gate.await_catch()
            time.sleep(3.5)  # longer than the time between two renewals
            assert proxy.count("renew") == 1
        eventually(lambda: proxy.count("renew") == 3)
        assert (proxy.connections, own.error) == (1, None)
