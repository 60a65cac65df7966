"""The vectors that keep this package and Go's plan identical."""

import copy
import dataclasses
import json

import kvregistry as k
from kvregistry._wire import decode, encode
from kvregistry.errors import _from_problem
from registry_process import ROOT
from samples import Boot


def cases(name):
    lines = (ROOT / "testdata" / name).read_text(encoding="utf-8").splitlines()
    assert lines
    return [json.loads(line) for line in lines]


def exact(value):
    """Tells True from 1, which == does not."""
    return json.dumps(value, sort_keys=True)


def test_pairing_gives_the_same_verdicts_and_reasons():
    for case in cases("pairing.jsonl"):
        specs = decode(k.Spec, case["producer"]), decode(k.Spec, case["consumer"])
        assert [vars(reason) for reason in k.mismatches(*specs)] == case["reasons"], case["name"]
        verdict = k.verdict(*specs)
        assert dataclasses.asdict(verdict) == {key: case[key] for key in ("fails", "doubts", "unchecked")}, case["name"]
        assert list(k.failures(*specs)) == verdict.fails, case["name"]


def test_pools_have_the_same_ids_members_and_reasons_in_any_order():
    for case in cases("pools.jsonl"):
        engines = [decode(k.Summary, {"boot_id": "b"} | engine) for engine in case["engines"]]
        assert k.pools(engines) == k.pools(reversed(engines)) == decode(k.Pools, case), case["name"]


def test_transfers_give_the_same_legs_bodies_and_errors():
    for case in cases("transfers.jsonl"):
        engines = [decode(k.Summary, case[side]) for side in ("producer", "consumer")]
        options = {key: case.get(key) for key in ("producer_dp", "consumer_dp", "callback_url")}
        try:
            transfer = k.transfer(*engines, **options, randbytes=lambda n, case=case: bytes.fromhex(case["random"])[:n])
        except k.RegistryError as error:
            assert "error" in case, f"{case['name']}: {error}"
            wanted = _from_problem(case["error"])
            assert (type(error), {"code": error.code} | vars(error)) == (type(wanted), vars(wanted)), case["name"]
            continue
        legs = {side: vars(getattr(transfer, side)) for side in ("producer", "consumer")}
        assert exact(vars(transfer) | legs) == exact(case.get("transfer")), case["name"]
        for side in legs:
            body = k.apply_leg(getattr(transfer, side), case["request"], case["other_reply"])
            assert exact(body) == exact(case[f"{side}_body"]), case["name"]


def test_an_applied_leg_shares_nothing_with_its_inputs():
    leg = k.Leg(name="p", boot_id="b", body={"a": {"leg": [1]}}, forward=("a",))
    inputs = ({"a": {"request": [2]}}, {"a": {"reply": [3]}})
    before = copy.deepcopy((leg, inputs))
    body = k.apply_leg(leg, *inputs)
    assert body == {"a": {"leg": [1], "request": [2], "reply": [3]}}
    for value in body["a"].values():
        value.clear()
    assert (leg, inputs) == before


def test_local_legs_equal_the_running_servers(client):
    p, d = Boot(client, "p", dp=2, connector="flagcx"), Boot(client, "d", role="decode", dp=2, connector="flagcx")
    ranks = {"producer_dp": 1, "consumer_dp": 0}
    remote = client.transfer("p", "d", **ranks)
    random = bytes.fromhex(remote.transfer_id.removeprefix("fgx-").replace("-", "")) + bytes(16)
    assert k.transfer(p.engine, d.engine, **ranks, randbytes=lambda n: random) == remote


def test_a_plan_names_what_is_unchecked_and_a_false_hybrid_is_sent(client):
    p = Boot(client, "p", connector="sglang", kv=k.KV(block_size=32, transfer_backend="nixl"))
    Boot(client, "silent", role="decode", connector="sglang")
    Boot(client, "larger", role="decode", connector="sglang", kv=k.KV(block_size=64))
    assert p.engine.kv.transfer_backend == "nixl"
    silent, larger = client.plan("p", "silent"), client.plan("p", "larger")
    assert silent.compatible
    assert "kv.block_size" in silent.unchecked
    assert [reason.code for reason in larger.reasons] == ["kv_mismatch"]
    assert "kv.block_size" not in larger.unchecked
    assert json.loads(encode(k.Model("m", hybrid=False)))["hybrid"] is False


def test_the_server_and_the_client_both_serve_a_pair_with_a_revision_on_one_side(client):
    p, d = Boot(client, "p", revision="abc1234"), Boot(client, "d", role="decode")
    plan, verdict = client.plan("p", "d"), k.verdict(p.spec, d.spec)
    assert (plan.verdict, plan.compatible, list(plan.doubts)) == ("doubtful", True, verdict.doubts)
    assert verdict.outcome == "doubtful"
    assert [worker.action for worker in client.handshake(producer="p", consumer="d").workers] == ["transfer"]
    assert client.transfer("p", "d").order == k.transfer(p.engine, d.engine).order
    assert [(pool.prefill, pool.decode) for pool in client.pools().pools] == [(("p",), ("d",))]
    assert (k.verdict(d.spec, p.spec).outcome, k.verdict(Boot(client, "q").spec, d.spec).outcome) == ("fails", "pairs")


def test_a_starting_engine_and_an_exit_are_read():
    fields = {"name": "e", "boot_id": "b", "state": "incomplete", "role": "", "model": {"name": ""}}
    starting = decode(k.Summary, fields | {"provisional": True, "work": "idle", "endpoint_holder": "f"})
    assert (starting.provisional, starting.work, starting.endpoint_holder) == (True, "idle", "f")
    assert k.pools([starting]) == k.Pools()
    boot = decode(k.Boot, {"boot_id": "b", "generation": 1, "exit_code": 0, "signal": "SIGTERM", "revision": "r"})
    assert (boot.exit_code, boot.signal, boot.revision) == (0, "SIGTERM", "r")
