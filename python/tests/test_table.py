import asyncio
import queue
import time

import pytest

import kvregistry as k
from registry_process import RegistryProcess, eventually
from samples import Boot


def brief(change):
    return change.engine.name, change.engine.boot_id, change.engine.reason or change.engine.state


def take(changes, count):
    return [brief(changes.get(timeout=60)) for _ in range(count)]


def test_a_restart_is_a_down_and_then_the_successor(client):
    changes = queue.SimpleQueue()
    old = Boot(client, "p")
    with k.Table(client, on_change=changes.put) as table:
        table.wait(timeout=60)
        new = Boot(client, "p")
        assert take(changes, 3) == [("p", old.id, "ready"), ("p", old.id, "superseded"), ("p", new.id, "ready")]
        assert (table.get("p"), table.settled) == (new.engine, True)


def test_it_converges_after_a_disconnection_and_is_silent_on_the_unchanged(client, proxy, proxied):
    changes = queue.SimpleQueue()
    _, drained, gone, replaced = (Boot(client, name) for name in ("same", "drained", "gone", "replaced"))
    with k.Table(proxied, on_change=changes.put) as table:
        take(changes, 4)
        proxy.go_away()
        table.wait(lambda: not table.settled, 60)
        client.drain("drained")
        gone.stop("crashed")
        successor, added = Boot(client, "replaced"), Boot(client, "added")
        assert (len(table.ready()), type(table.error)) == (4, k.Unavailable)
        proxy.come_back()
        assert sorted(take(changes, 5), key=lambda change: change[0]) == [
            ("added", added.id, "ready"),
            ("drained", drained.id, "draining"),
            ("gone", gone.id, "crashed"),
            ("replaced", replaced.id, "superseded"),
            ("replaced", successor.id, "ready"),
        ]
        last = Boot(client, "last")
        assert take(changes, 1) == [("last", last.id, "ready")]
        assert table.engines() == list(client.engines().engines)


def test_a_silent_stream_is_left_for_another_replica(registry, client, proxy):
    with k.Table(k.Client([proxy.url, registry.url], namespace=client.namespace), silence=1) as table:
        table.wait(timeout=60)
        with proxy.hold_replies("watch"):
            Boot(client, "p")
            table.wait(table.ready, 60)
        assert proxy.count("watch") >= 1


def test_a_silent_stream_is_reported(client, proxy, proxied):
    Boot(client, "p")
    with k.Table(proxied, silence=1) as table:
        table.wait(timeout=60)
        with proxy.hold_replies("watch"):
            assert "silent" in str(eventually(lambda: table.error))
            assert (table.settled, len(table.ready())) == (False, 1)


@pytest.mark.slow
def test_bookmarks_keep_an_idle_stream_open(proxy, proxied):
    with k.Table(proxied, silence=8) as table:
        table.wait(timeout=60)
        time.sleep(9)
        assert (table.settled, proxy.count("watch")) == (True, 1)


def test_a_replica_that_has_its_limit_of_watches_is_passed_over(tmp_path, registry, client):
    Boot(client, "p")
    with (
        RegistryProcess(tmp_path, "--max-watches", "1") as full,
        k.Table(k.Client(full.url, namespace=client.namespace)) as first,
    ):
        first.wait()
        with k.Table(k.Client([full.url, registry.url], namespace=client.namespace)) as table:
            table.wait(table.ready, 60)


def test_an_unsettled_replica_is_left_for_a_settled_one(own_registry, registry, client):
    own_registry.kill()
    own_registry.start(settle="5m")
    Boot(client, "p")
    with k.Table(k.Client([own_registry.url, registry.url], namespace=client.namespace)) as table:
        table.wait(lambda: table.settled and table.ready(), 60)


def test_an_absent_registry_is_not_an_empty_fleet(proxy, proxied):
    proxy.go_away()
    with k.Table(proxied) as table:
        with pytest.raises(k.Unavailable):
            table.wait(timeout=0.1)
        with pytest.raises(k.Unavailable):
            table.transfer("p", "d")
        assert not table.synced


def test_reads_and_transfers_need_no_registry(client, proxy, proxied):
    Boot(client, "p", dp=2)
    Boot(client, "d", role="decode")
    Boot(client, "b", role="both", model="other")
    Boot(client, "half", tp=2, ranks=[0])
    with k.Table(proxied) as table:
        table.wait(timeout=60)
        with pytest.raises(k.NotFound):
            table.transfer("nobody", "d")
        with pytest.raises(TimeoutError):
            table.wait(lambda: table.get("nobody"), 0.01)
        proxy.go_away()
        assert [e.name for e in table.ready("prefill")] == ["b", "p"]
        assert [e.name for e in table.ready("decode", "m")] == ["d"]
        assert {table.transfer("p", "d").producer.dp for _ in range(100)} == {0, 1}


def test_a_failing_callback_does_not_stop_a_filtered_watch(client, caplog):
    with k.Table(client, labels={"zone": "a"}, on_change=lambda change: 1 / 0) as table:
        for name, zone in (("p", "a"), ("q", "b"), ("r", "a")):
            Boot(client, name, labels={"zone": zone})
        table.wait(lambda: table.get("r"), 60)
        assert [e.name for e in table.engines()] == ["p", "r"]
    assert "ZeroDivisionError" in caplog.text


def test_the_async_table_tells_a_slow_reader_of_each_boot_that_it_saw(client):
    old, gone = Boot(client, "p"), Boot(client, "q")

    async def main():
        async with k.AsyncTable(client) as table:
            changes = table.changes()

            async def next_change():
                return brief(await asyncio.wait_for(anext(changes), 60))

            assert [await next_change() for _ in range(2)] == [("p", old.id, "ready"), ("q", gone.id, "ready")]
            gone.stop("crashed")
            Boot(client, "p")
            new, _ = Boot(client, "p"), Boot(client, "d", role="decode")
            await table.wait(lambda: table.get("d"), 60)
            assert [await next_change() for _ in range(4)] == [
                ("p", old.id, "superseded"),
                ("q", gone.id, "crashed"),
                ("d", table.get("d").boot_id, "ready"),
                ("p", new.id, "ready"),
            ]
            assert table.transfer("p", "d").producer.boot_id == new.id
            with pytest.raises(TimeoutError):
                await table.wait(lambda: False, 0.01)
            rest = asyncio.ensure_future(anext(changes, "ended"))
            await asyncio.sleep(0)
        assert await asyncio.wait_for(rest, 60) == "ended"

    asyncio.run(main())
