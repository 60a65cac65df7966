"""A real model on real vLLM servers, behind the example router."""

import contextlib
import json
import os
import signal
from types import SimpleNamespace

import pytest
from model import TP2_MODEL
from serving import Server, complete, first_leg, get, post, question

import kvregistry
from ports import free_port
from registry_process import EXAMPLES, Child, RegistryProcess, eventually

# Each is one token, so all the prompts have one length. No two checks share one, so that old KV cannot pass.
WORDS = ["apple", "tiger", "garden", "window", "silver", "planet", "doctor", "winter", "coffee"]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def answers(logs):
    """What a single engine, with no connector, answers."""
    with Server(logs, "single") as single:
        single.wait()
        answers = {word: complete(single.url, question(word)) for word in WORDS}
    assert all(word in answer for word, answer in answers.items()), answers
    return answers


@pytest.fixture(scope="class")
def fleet(logs, answers):
    with contextlib.ExitStack() as stack:
        registry = stack.enter_context(RegistryProcess(logs / "registry", port=free_port()))
        env = {"KVREGISTRY_SERVER": registry.url}
        router = stack.enter_context(Child(EXAMPLES / "router.py", "--listen", "127.0.0.1:0", env=env))
        client = stack.enter_context(kvregistry.Client(registry.url, timeout=30))
        fleet = SimpleNamespace(
            registry=registry,
            env=env,
            client=client,
            router=router.line().rpartition(" ")[2],
            prefill=stack.enter_context(Server(logs, "prefill", "kv_producer", env=env)),
            decode=stack.enter_context(Server(logs, "decode", "kv_consumer", env=env)),
        )
        ready(fleet, fleet.prefill.wait().name)
        ready(fleet, fleet.decode.wait().name)
        yield fleet


def ready(fleet, name, after=None):
    """Waits until the router has a ready boot of the name, other than after, and returns its summary."""
    stale = (None, after and after.boot_id)
    eventually(lambda: json.loads(get(f"{fleet.router}/health"))["ready"].get(name) not in stale)
    return fleet.client.engine(name)


@contextlib.contextmanager
def only_transferred_kv(decode):
    """Checks by vLLM's own counters that the decode engine read its prompts' KV, and computed none."""
    counters = [
        ("prompt_tokens_by_source_total", 'source="external_kv_transfer"'),
        ("nixl_bytes_transferred_sum", ""),
        ("prompt_tokens_by_source_total", 'source="local_compute"'),
    ]
    tokens, moved, computed = (decode.metric(*counter) for counter in counters)
    yield
    eventually(lambda: decode.metric(*counters[0]) > tokens and decode.metric(*counters[1]) > moved)
    assert decode.metric(*counters[2]) == computed


class TestWithThePlugin:
    def test_greedy_output_equals_a_single_engines(self, fleet, answers):
        with only_transferred_kv(fleet.decode):
            assert complete(fleet.router, question("apple")) == answers["apple"]

    def test_the_answer_comes_from_the_kv_and_not_from_the_decode_engines_prompt(self, fleet, answers):
        params = first_leg(fleet.prefill.url, question("tiger"))
        assert complete(fleet.decode.url, question("apple") | {"kv_transfer_params": params}) == answers["tiger"]

    def test_output_is_the_same_after_the_prefill_is_killed_and_restarted(self, fleet, answers):
        assert complete(fleet.router, question("garden")) == answers["garden"]
        old, late = ready(fleet, "prefill"), first_leg(fleet.prefill.url, question("garden"))
        fleet.prefill.kill()
        fleet.prefill.start().wait()
        new = ready(fleet, "prefill", after=old)
        old_id, new_id = old.replicas[0].engine_id, new.replicas[0].engine_id
        assert new_id != old_id
        eventually(lambda: f"kvregistry dropped peer {old_id}" in fleet.decode.log())

        assert post(fleet.decode.url, question("garden") | {"kv_transfer_params": late})[0] == 500
        assert f"kvregistry refuses peer {old_id}" in fleet.decode.log()
        with only_transferred_kv(fleet.decode):
            assert complete(fleet.router, question("window")) == answers["window"]

    def test_serving_and_a_restart_go_on_with_the_registry_away(self, fleet, answers):
        assert complete(fleet.router, question("silver")) == answers["silver"]
        old = ready(fleet, "prefill")
        fleet.registry.kill()
        try:
            with only_transferred_kv(fleet.decode):
                assert complete(fleet.router, question("planet")) == answers["planet"]
            fleet.prefill.kill()
            fleet.prefill.start().wait()
            with only_transferred_kv(fleet.decode):
                assert complete(fleet.router, question("doctor")) == answers["doctor"]
        finally:
            fleet.registry.start()
        ready(fleet, "prefill", after=old)
        ready(fleet, "decode")

    def test_each_dp_engine_registers_and_its_offset_reaches_it(self, fleet, answers, logs):
        flags = ["--data-parallel-size", "2"]
        with Server(logs, "wide", "kv_producer", env=fleet.env, flags=flags) as server:
            server.wait()
            for rank, word in enumerate(["winter", "coffee"]):
                engine = ready(fleet, f"wide-dp{rank}")
                assert (engine.parallel.dp_offset, engine.endpoint) == (rank, server.url)
                leg = fleet.client.transfer(engine.name, "decode").producer
                params = first_leg(server.url, question(word), leg.headers)
                assert params["remote_engine_id"] == engine.replicas[0].engine_id
                assert params["remote_port"] == engine.replicas[0].ports["side_channel"]
                with only_transferred_kv(fleet.decode):
                    assert complete(fleet.decode.url, question(word) | {"kv_transfer_params": params}) == answers[word]

    def test_an_engine_goes_down_after_sigterm(self, fleet):
        os.kill(fleet.decode.process.pid, signal.SIGTERM)
        # The API server usually kills the engine core before the connector has released its lease.
        assert eventually(lambda: fleet.client.engine("decode").reason) in ("expired", "stopped")


def test_kv_moves_from_tp_2_to_tp_2_and_to_tp_1(logs, client, env):
    options, split = {"env": env, "model": TP2_MODEL}, ["--tensor-parallel-size", "2"]
    with (
        Server(logs, "split-prefill", "kv_producer", flags=split, **options) as prefill,
        Server(logs, "split-decode", "kv_consumer", flags=split, **options) as split_decode,
        Server(logs, "whole-decode", "kv_consumer", **options) as whole_decode,
    ):
        for server, size in ((prefill, 2), (split_decode, 2), (whole_decode, 1)):
            workers = client.lookup(server.wait().name, wait=60).workers
            assert [worker.rank.tp for worker in workers] == list(range(size))
            assert len({worker.payload for worker in workers}) == size

        # This model forgets a secret word, but goes on with a repeated one.
        bodies = {
            word: question(word) | {"model": TP2_MODEL, "prompt": f" {word}" * 200 + " the"} for word in WORDS[:3]
        }
        alone = {word: complete(whole_decode.url, body) for word, body in bodies.items()}
        assert len(set(alone.values())) == 3, alone
        for decode, ranks, word in ((split_decode, 2, WORDS[1]), (whole_decode, 1, WORDS[2])):
            eventually(lambda decode=decode, ranks=ranks: decode.log().count("connected ahead") == ranks)
            # The decoder gets another prompt, so only the KV has the word.
            body = bodies[WORDS[0]] | {"kv_transfer_params": first_leg(prefill.url, bodies[word])}
            with only_transferred_kv(decode):
                assert complete(decode.url, body) == alone[word]
            assert decode.log().count("answers from the registry and 0 from the side channel") == ranks


def test_what_stock_vllm_does_when_the_prefill_restarts(logs, answers):
    with (
        Server(logs, "stock-prefill", "kv_producer", stock=True) as prefill,
        Server(logs, "stock-decode", "kv_consumer", stock=True) as decode,
    ):

        def outcome(word):
            status, reply = post(
                decode.url, question(word) | {"kv_transfer_params": first_leg(prefill.url, question(word))}
            )
            return status if status != 200 else "right" if reply["choices"][0]["text"] == answers[word] else "wrong"

        prefill.wait()
        decode.wait()
        assert outcome("apple") == "right"

        prefill.kill()
        prefill.start().wait()
        same_id = [outcome(word) for word in WORDS[1:5]]

        prefill.kill()
        del prefill.transfer["engine_id"]
        prefill.start().wait()
        new_id = [outcome(word) for word in WORDS[5:9]]

    assert same_id == [500] * 4
    assert new_id == ["right"] * 4
