import queue
import random
import shutil
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import kvregistry as k
from registry_process import Child, eventually
from samples import Boot


@pytest.fixture
def drops():
    return queue.SimpleQueue()


@pytest.fixture
def peers(proxied, drops):
    with k.PeerCache(proxied, on_drop=drops.put, silence=120) as peers:
        peers.table.wait(timeout=60)
        yield peers


def address(reply):
    return reply.workers[0].kv_base_addrs[0]


def catch_up(client, peers):
    """Returns once the cache has handled all that happened before: it takes events and callbacks one at a time."""
    marker, called = Boot(client, "marker"), threading.Event()
    peers.table.wait(lambda: peers.table.get("marker") == marker.engine, 60)
    peers._callbacks.submit(called.set)
    assert called.wait(60)


def dropped(drops):
    drop = drops.get(timeout=60)
    return drop.engine.boot_id, drop.reason


def test_a_hit_needs_no_network(client, proxy, peers):
    p, _ = Boot(client, "p", dp=2), Boot(client, "d", role="decode")
    catch_up(client, peers)
    asks = [
        lambda: peers.lookup("p"),
        lambda: peers.handshake(producer="p", consumer="d", peer_dp=0),
        lambda: peers.handshake(consumer="d", peer_engine_id=p.engine_id(1)),
    ]
    first = [ask() for ask in asks]
    assert [[w.rank.dp for w in reply.workers] for reply in first] == [[0, 1], [0], [1]]
    requests = len(proxy.requests)
    assert [ask() for ask in asks] == first
    assert len(proxy.requests) == requests
    proxy.go_away()
    assert [ask() for ask in asks] == first


def test_a_restart_drops_the_old_boot_with_its_workers(client, peers, drops):
    old, _ = Boot(client, "p", tp=2), Boot(client, "d", role="decode", tp=2)
    for tp in (1, 0):
        peers.handshake(consumer="d", peer_engine_id=old.engine_id(), tp=tp)
    Boot(client, "p", 0x2000, tp=2)
    drop = drops.get(timeout=60)
    assert (drop.engine.boot_id, drop.reason) == (old.id, "superseded")
    assert [w.kv_base_addrs for w in drop.workers] == [(0x1000,), (0x1001,)]
    assert address(peers.lookup("p")) == 0x2000
    with pytest.raises(k.Superseded):
        peers.handshake(consumer="d", peer_engine_id=old.engine_id())


def test_an_idle_user_is_told_of_a_death(client, peers, drops):
    p = Boot(client, "p", ttl=3)
    peers.lookup("p")
    drop = drops.get(timeout=60)
    assert (drop.reason, drop.engine.replicas[0].engine_id) == ("expired", p.engine_id())


def test_new_memory_drops_a_peer_and_a_drain_does_not(client, peers, drops):
    p = Boot(client, "p")
    before = peers.lookup("p")
    client.drain("p")
    p.publish()
    catch_up(client, peers)
    assert (peers.lookup("p") is before, drops.empty()) == (True, True)
    p.publish(memory_epoch=1)
    assert dropped(drops) == (p.id, "version_changed")
    with pytest.raises(k.VersionChanged):
        peers.acquire(before)


def test_a_peer_that_ends_in_use_is_dropped_once_after_the_last_holder(client, peers, drops):
    p = Boot(client, "p")
    reply = peers.lookup("p")
    release = peers.acquire(reply)
    with peers.hold(reply):
        p.stop("crashed")
        catch_up(client, peers)
        for new_use in (lambda: peers.lookup("p"), lambda: peers.acquire(reply)):
            with pytest.raises(k.Down) as caught:
                new_use()
            assert caught.value.reason == "crashed"
        release()
        release()
        Boot(client, "p", 0x2000)
        successor = peers.lookup("p")
        assert drops.empty()
    assert dropped(drops) == (p.id, "crashed")
    catch_up(client, peers)
    assert (peers.lookup("p") is successor, drops.empty()) == (True, True)


def test_a_successor_is_handed_out_only_after_its_predecessors_drop(client):
    entered, proceed = threading.Event(), threading.Event()
    Boot(client, "p")
    with (
        k.PeerCache(client, on_drop=lambda _: entered.set() or proceed.wait(60)) as peers,
        ThreadPoolExecutor() as pool,
    ):
        peers.lookup("p")
        Boot(client, "p", 0x2000)
        assert entered.wait(60)
        successor = pool.submit(peers.lookup, "p")
        early = wait([successor], timeout=0.3).done
        proceed.set()
        assert (early, address(successor.result())) == (set(), 0x2000)


@pytest.mark.parametrize("restored", ["to an older boot", "empty"])
def test_an_unsettled_registry_cannot_bring_back_an_older_boot(own_registry, tmp_path, drops, restored):
    client = k.Client(own_registry.url)
    Boot(client, "p")
    own_registry.stop()
    if restored != "empty":
        shutil.copytree(own_registry.data_dir, tmp_path / "backup")
    own_registry.start()
    Boot(client, "p", 0x2000)
    with k.PeerCache(client, on_drop=drops.put) as peers:
        peers.table.wait(timeout=60)
        peers.lookup("p")
        own_registry.kill()
        own_registry.data_dir = tmp_path / "backup"
        own_registry.start(settle="5m")
        catch_up(client, peers)
        assert (address(peers.lookup("p")), drops.empty()) == (0x2000, True)
        with pytest.raises(k.RegistryError) as caught:
            peers.lookup("p", tp=0)
        assert not caught.value.settled


def test_an_unsettled_registry_cannot_bring_back_an_evicted_boot(own_registry, tmp_path):
    client = k.Client(own_registry.url)
    p = Boot(client, "p")
    own_registry.stop()
    shutil.copytree(own_registry.data_dir, tmp_path / "backup")
    own_registry.start()
    client.evict("p", p.id)
    with k.PeerCache(client) as peers:
        peers.table.wait(timeout=60)
        own_registry.kill()
        own_registry.data_dir = tmp_path / "backup"
        own_registry.start(settle="5m")
        catch_up(client, peers)
        assert (client.lookup("p").engine.boot_id, peers.table.get("p")) == (p.id, None)
        with pytest.raises(k.Unavailable, match="behind"):
            peers.lookup("p")


def test_a_held_peer_that_returns_unchanged_is_not_dropped(client, peers, drops):
    p = Boot(client, "p", tp=2)
    catch_up(client, peers)
    with peers.hold(peers.lookup("p")):
        p.publish(ranks=[0])
        eventually(lambda: peers.stats().peers == 0)
        p.publish()
        peers.lookup("p")
    catch_up(client, peers)
    assert drops.empty()


def test_a_reply_that_a_restart_overtook_is_not_used(client, proxy, peers):
    Boot(client, "p")
    catch_up(client, peers)
    with ThreadPoolExecutor() as pool, proxy.hold_replies("workers", once=True) as gate:
        slow = pool.submit(peers.lookup, "p")
        gate.await_catch()
        Boot(client, "p", 0x2000)
        catch_up(client, peers)
        gate.open()
        assert address(slow.result()) == address(peers.lookup("p")) == 0x2000


def test_a_reply_that_a_death_overtook_is_not_used(client, proxy, peers):
    p = Boot(client, "p")
    catch_up(client, peers)
    with ThreadPoolExecutor() as pool, proxy.hold_replies("workers", once=True) as gate:
        slow = pool.submit(peers.lookup, "p")
        gate.await_catch()
        p.stop()
        catch_up(client, peers)
        gate.open()
        assert isinstance(slow.exception(), k.Down)


def test_every_fetch_is_pinned_to_what_the_table_shows(client, proxy, proxied):
    p, _ = Boot(client, "p"), Boot(client, "d", role="decode")
    with k.PeerCache(proxied) as peers:
        peers.lookup("p")
        peers.handshake(producer="p", consumer="d")
    assert proxy.count("^GET") == proxy.count(f"^GET .*boot_id={p.id}&version={p.engine.version}") == 2


def test_a_reply_that_is_ahead_of_the_watch_waits_for_it(client, proxy, peers, drops):
    old = Boot(client, "p")
    peers.lookup("p")
    with ThreadPoolExecutor() as pool, proxy.hold_replies("watch") as gate:
        new = Boot(client, "p", 0x2000, tp=2, ranks=[0])
        gate.await_catch()
        new.publish(0x2000)
        new.publish(0x3000)
        early = pool.submit(peers.lookup, "p", boot_id=new.id)
        eventually(lambda: proxy.count(new.id))
        assert (early.done(), drops.empty()) == (False, True)
        gate.open()
        assert (address(early.result()), dropped(drops)) == (0x3000, (old.id, "superseded"))
    catch_up(client, peers)
    assert (peers.lookup("p", boot_id=new.id) is early.result(), drops.empty()) == (True, True)


def test_a_peer_that_the_watch_does_not_show_is_not_handed_out(client, proxy, peers, drops):
    with ThreadPoolExecutor() as pool, proxy.hold_requests("watch") as gate:
        proxy.go_away()
        proxy.come_back()
        gate.await_catch()
        p = Boot(client, "p")
        with proxy.hold_replies("workers", once=True) as answered:
            lookup = pool.submit(peers.lookup, "p")
            answered.await_catch()
        with pytest.raises(k.NotFound):
            peers.lookup("nobody")
        p.stop()
        gate.open()
        assert (type(lookup.exception()), drops.empty()) == (k.Down, True)


def test_a_callback_may_look_up_the_successor(client):
    found = queue.SimpleQueue()
    Boot(client, "p")
    with k.PeerCache(client, on_drop=lambda drop: found.put(peers.lookup("p", wait=30))) as peers:
        peers.lookup("p")
        Boot(client, "p", 0x2000)
        assert address(found.get(timeout=60)) == 0x2000


def test_a_handshake_is_asked_again_when_the_asker_restarts(client, peers, drops):
    Boot(client, "p", tp=2)
    Boot(client, "d", role="decode", tp=2)
    assert len(peers.handshake(producer="p", consumer="d").workers) == 1
    Boot(client, "d", role="decode", tp=1)
    catch_up(client, peers)
    assert (len(peers.handshake(producer="p", consumer="d").workers), drops.empty()) == (2, True)


@pytest.mark.parametrize("limit", [{"max_entries": 2}, {"max_bytes": 250_000}])
def test_the_least_recently_used_idle_peer_is_evicted(client, drops, limit):
    boots = {name: Boot(client, name) for name in "abc"}
    for boot in boots.values():
        boot.publish(payload=bytes(100_000))
    with k.PeerCache(client, on_drop=drops.put, **limit) as peers:
        for name in "abac":
            peers.lookup(name)
        assert dropped(drops) == (boots["b"].id, "cache_full")
        with peers.hold(peers.lookup("a")):
            peers.lookup("c")
            peers.lookup("b")
            assert dropped(drops) == (boots["c"].id, "cache_full")
        assert (peers.stats().entries, drops.empty()) == (2, True)


def test_restarts_beside_readers_leak_nothing_and_drop_each_boot_once(client):
    drops, used, stop = [], set(), threading.Event()

    def read():
        newest = 0
        while not stop.wait(random.random() / 500):
            try:
                with peers.hold(peers.lookup("p")) as reply:
                    used.add(reply.engine.boot_id)
                    assert reply.engine.boot_id not in [drop.engine.boot_id for drop in drops]
                    assert address(reply) >= newest
                    newest = address(reply)
            except (k.Superseded, k.Down, k.VersionChanged, k.NotFound):
                pass

    with k.PeerCache(client, on_drop=drops.append) as peers, ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for count in range(1, 101):
                last = Boot(client, "p", count)
            eventually(lambda: last.id in used)
            last.stop()
            catch_up(client, peers)
        finally:
            stop.set()
        for reader in readers:
            reader.result()
        told = Counter(drop.engine.boot_id for drop in drops)
        assert (used <= set(told), set(told.values())) == (True, {1})
        assert (peers.stats().entries, peers.stats().bytes) == (0, 0)


def test_a_forked_child_follows_restarts_and_leaves_the_parent_working(client, env):
    script = """
import os, time
import kvregistry as k

def await_address(wanted):
    while peers.lookup("p").workers[0].kv_base_addrs != (wanted,):
        time.sleep(0.01)
    print(wanted, flush=True)

peers = k.PeerCache(k.Client())
peers.table.wait(timeout=60)
peers.lookup("p")
if os.fork() == 0:
    import signal
    signal.alarm(60)
    await_address(1)
    await_address(2)
    peers.close()
    os._exit(0)
os.wait()
await_address(3)
"""
    Boot(client, "p", 1)
    with Child("-W", "ignore", "-c", script, env=env) as child:
        for count in (1, 2, 3):
            assert child.line() == str(count)
            if count < 3:
                Boot(client, "p", count + 1)


@pytest.mark.parametrize("added_by", ["a request", "a new watch"])
def test_the_watch_follows_only_the_engines_in_use(monkeypatch, client, proxy, proxied, drops, added_by):
    if added_by == "a new watch":  # as when a load balancer takes the request to another replica
        subscribe = proxied._subscribe
        monkeypatch.setattr(proxied, "_subscribe", lambda watch, _, names: subscribe(watch, uuid.uuid4(), names))
    p, asker = Boot(client, "p"), Boot(client, "d", role="decode")
    Boot(client, "unused")
    with k.PeerCache(proxied, on_drop=drops.put) as peers:
        table = peers._table
        table.wait(timeout=60)
        peers.handshake(producer="p", consumer="d")
        table.wait(lambda: table.get("p") and table.get("d"), 60)
        assert [(engine.name, engine.replicas) for engine in table.engines()] == [("d", ()), ("p", ())]
        assert (proxy.count("/watch"), proxy.count("/handshake")) == (1 if added_by == "a request" else 2, 1)
        asker.stop()
        eventually(lambda: peers.stats().entries == 0)
        Boot(client, "p")
        assert dropped(drops) == (p.id, "superseded")
        peers.table.wait(timeout=60)
        assert peers.table.get("unused").replicas


def test_the_watch_sheds_the_names_that_the_cache_no_longer_uses(client, proxy, proxied, drops):
    Boot(client, "p")
    with k.PeerCache(proxied, on_drop=drops.put) as peers:
        before = peers.lookup("p")
        for number in range(100):
            with pytest.raises(k.NotFound):
                peers.lookup(f"nobody-{number}")
        assert (proxy.count("/watch"), drops.empty(), peers.lookup("p") is before) == (2, True, True)
