"""Pools, revisions, fabrics and cordons, against the real server."""

import asyncio

import pytest

import kvregistry as k
from samples import Boot, spec


def rollout(client):
    for name, role, revision in (("pa", "prefill", "a"), ("da", "decode", "a"), ("pb", "prefill", "b")):
        Boot(client, name, role=role, revision=revision, endpoint=f"http://{name}.example")


def members(pools):
    return [(pool.revision, *pool.prefill, *pool.decode) for pool in pools.pools]


def test_a_tables_pools_are_the_servers_through_a_rollout(client):
    rollout(client)
    with k.Table(client) as table:
        table.wait(lambda: table.settled, 60)
        pools = table.pools()
        assert (pools, members(pools)) == (client.pools(), [("a", "pa", "da")])
        assert [(u.name, u.against, u.reasons[0].code) for u in pools.unpaired] == [("pb", "da", "model_mismatch")]
        Boot(client, "db", role="decode", revision="b")
        table.wait(lambda: table.get("db"), 60)
        assert (table.pools(), members(table.pools())) == (client.pools(), [("a", "pa", "da"), ("b", "pb", "db")])
        assert table.pools().pools[0].id == pools.pools[0].id
    assert not table.pools().settled


def test_revision_filters_wherever_model_does(client):
    rollout(client)

    async def pools_of(revision):
        async with k.AsyncTable(client, revision=revision) as table:
            await table.wait(timeout=60)
            return table.pools()

    assert [engine.name for engine in client.engines(revision="b").engines] == ["pb"]
    assert [group["targets"] for group in client.targets(revision="b")] == [["pb.example:80"]]
    for pools in (client.pools(revision="b"), asyncio.run(pools_of("b"))):
        assert [(u.name, u.reasons[0].code) for u in pools.unpaired] == [("pb", "no_partner")]
    with k.Table(client, revision="a") as narrow, k.Table(client) as whole:
        narrow.wait(timeout=60)
        whole.wait(timeout=60)
        assert [engine.name for engine in narrow.engines()] == ["da", "pa"]
        assert whole.ready(revision="a") == narrow.engines()


def test_fabrics_must_be_equal_where_both_sides_give_one(client):
    p = Boot(client, "p", kv=k.KV(fabric="ib-1"))
    other, silent = Boot(client, "other", role="decode", kv=k.KV(fabric="ib-2")), Boot(client, "silent", role="decode")
    assert p.engine.kv.fabric == "ib-1"
    assert k.failures(p.spec, other.spec) == client.plan("p", "other").reasons != ()
    assert k.mismatches(p.spec, silent.spec) == ()


def test_an_unsupported_pair_is_no_known_failure():
    producer, consumer = spec(tp=3), spec("decode", tp=6)
    assert [reason.code for reason in k.mismatches(producer, consumer)] == ["unsupported"]
    assert k.failures(producer, consumer) == ()


def test_a_cordon_drains_its_hosts_engines_now_and_later(client):
    Boot(client, "now")
    cordon = client.cordon("192.0.2.10", reason="new kernel")
    Boot(client, "later")
    assert (cordon.host, cordon.reason, client.cordons()) == ("192.0.2.10", "new kernel", (cordon,))
    assert [(e.state, e.cordon, e.drain) for e in client.engines().engines] == [("draining", cordon, None)] * 2
    client.uncordon("192.0.2.10")
    assert [(e.state, e.cordon) for e in client.engines().engines] == [("ready", None)] * 2
    assert client.cordons() == ()
    assert client.cordon("[2001:DB8::1]").host == "2001:db8::1"


@pytest.mark.parametrize("host", ["", "..", None, "a/b", "node 1", "node?x=1", "192.0.2.10:80"])
def test_what_is_no_host_is_not_cordoned(client, host):
    with pytest.raises(k.Invalid, match="host"):
        client.cordon(host)
    assert client.cordons() == ()
