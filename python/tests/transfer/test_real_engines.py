"""KV bytes move between real NIXL agents and real Mooncake engines, one process a rank."""

import contextlib
import json
import uuid
from pathlib import Path

import numpy as np
import pytest
from kv_transfer import BLOCKS, HEAD_BYTES, HEADS, LAYERS

from registry_process import EXAMPLES, Child

HERE = Path(__file__).parent


class Engine:
    """The processes of one boot."""

    def __init__(self, stack, env, folder, name, role, connector, tp_size, *flags, cache=None):
        self.name, self.boot_id = name, str(uuid.uuid4())
        self.files = [folder / f"{self.boot_id}-{tp}" for tp in range(tp_size)]
        if cache is not None:
            for file, heads in zip(self.files, np.split(cache, tp_size, axis=2), strict=True):
                file.write_bytes(heads.tobytes())
        env = env | {"KVREGISTRY_BOOT_ID": self.boot_id, "MC_TRANSFER_TIMEOUT": "5"}
        self.ranks = [
            stack.enter_context(
                Child(HERE / "rank_process.py", name, role, connector, tp, tp_size, file, *flags, env=env)
            )
            for tp, file in enumerate(self.files)
        ]

    def answers(self):
        return [json.loads(rank.line()) for rank in self.ranks]

    def read_from(self, producer):
        for rank in self.ranks:
            rank.say(f"{producer.name} {producer.boot_id}")
        answers = self.answers()
        shards = [np.fromfile(file, np.uint8).reshape(LAYERS, BLOCKS, -1, HEAD_BYTES) for file in self.files]
        return answers, np.concatenate(shards, axis=2)


def random_cache(seed):
    return np.random.default_rng(seed).integers(0, 256, (LAYERS, BLOCKS, HEADS, HEAD_BYTES), np.uint8)


@pytest.mark.parametrize(("producer_tp", "consumer_tp"), [(2, 4), (4, 2)])
@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
def test_bytes_follow_the_plan_and_a_restart(env, tmp_path, connector, producer_tp, consumer_tp):
    before, after = random_cache(1), random_cache(2)
    with contextlib.ExitStack() as stack:

        def start(name, role, tp_size, *flags, cache=None):
            return Engine(stack, env, tmp_path, name, role, connector, tp_size, *flags, cache=cache)

        first = start("prefill-0", "prefill", producer_tp, cache=before)
        consumer = start("decode-0", "decode", consumer_tp)
        control = start("decode-control", "decode", consumer_tp, "--cache-forever")
        for engine in (first, consumer, control):
            engine.answers()

        for reader in (consumer, control, consumer):
            answers, cache = reader.read_from(first)
            assert [(a["error"], a["dropped"]) for a in answers] == [(None, [])] * consumer_tp
            assert np.array_equal(cache, before)
        assert [a["misses"] for a in answers] == [1] * consumer_tp

        for rank in first.ranks:
            rank.kill()
        second = start("prefill-0", "prefill", producer_tp, cache=after)
        second.answers()

        answers, cache = consumer.read_from(second)
        assert [a["error"] for a in answers] == [None] * consumer_tp
        assert np.array_equal(cache, after)
        sources = {2: [[0], [0], [1], [1]], 4: [[0, 1], [2, 3]]}[producer_tp]
        assert [a["dropped"] for a in answers] == [[[first.boot_id, ranks]] for ranks in sources]

        answers, cache = control.read_from(second)
        print("the control that caches forever:", answers)
        for got, wanted in zip(np.split(cache, consumer_tp, 2), np.split(after, consumer_tp, 2), strict=True):
            assert not np.array_equal(got, wanted)


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
def test_the_example_moves_a_cache_between_two_processes(env, connector):
    script = EXAMPLES / "kv_transfer.py"
    with Child(script, "prefill", "--connector", connector, env=env) as prefill:
        digest = prefill.line_matching(r"^prefill holds \w{16}$").split()[-1]
        with Child(script, "decode", "--connector", connector, env=env) as decode:
            assert decode.line_matching("^decode ") == f"decode read {digest}"
            assert decode.process.wait(60) == 0
