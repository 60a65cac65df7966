"""Engines as groups of forked ranks, and the part of a router and the schedulers in a request."""

import dataclasses
import importlib
import importlib.util
import itertools
import multiprocessing
import time
import uuid

import numpy as np
from shapes import MOVED, Shape, random_cache

from installation import SWITCH
from ports import free_port
from registry_process import WAIT_TIMEOUT, eventually

# vllm-ascend needs an older vLLM than the newest, so each has an environment of its own.
_RANKS, CONNECTORS = (
    ("ascend_ranks", ["ascend", "ascend-layerwise"])
    if importlib.util.find_spec("vllm_ascend")
    else ("mooncake_ranks", ["mooncake"])
)
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([_RANKS])

_seeds = itertools.count()


def _serve(pipe, shape, *args):
    import ranks

    ranks.serve(importlib.import_module(_RANKS).RANKS[shape.connector], pipe, shape, *args)


class Engine:
    """One boot."""

    def __init__(self, name, shape, environment):
        self.name, self.shape, self.environment = name, shape, environment
        self.boot_id = str(uuid.uuid4())
        environment = environment | {"KVREGISTRY_NAME": name, "KVREGISTRY_BOOT_ID": self.boot_id}
        self.pipes, self.processes = [], []
        for tp in range(shape.tp):
            ours, theirs = FORKS.Pipe()
            self.pipes.append(ours)
            self.processes.append(FORKS.Process(target=_serve, args=(theirs, shape, tp, environment), daemon=True))
            self.processes[-1].start()
            theirs.close()
        self._starting = self.alive = True

    def started(self):
        if self._starting:
            self._starting = False
            self._answers(5 * WAIT_TIMEOUT)
        return self

    def ask(self, command, *args):
        """Returns each rank's answer."""
        for pipe in self.started().pipes:
            pipe.send((command, args))
        return self._answers(2 * WAIT_TIMEOUT)

    def _answers(self, timeout):
        answers = []
        for pipe in self.pipes:
            assert pipe.poll(timeout), f"a rank of {self.name} does not answer: see {self.shape.log}"
            answer, error = pipe.recv()
            assert error is None, f"a rank of {self.name} failed:\n{error}"
            answers.append(answer)
        return answers

    def all(self, command, *args):
        """Waits until every rank's answer is true."""
        eventually(lambda: all(self.ask(command, *args)))

    def await_link(self, peer):
        """Waits for the plug-in to connect ahead to a boot."""
        peer.started()
        self.all("linked", peer.name, peer.boot_id)

    def kill(self):
        self.alive = False
        for process in self.processes:
            process.kill()
            process.join()


class Fleet:
    """Starts the engines of one test, and kills them after it."""

    def __init__(self, connector, folder, registry_environment, prefill_tp=1, decode_tp=1):
        self.connector, self.folder, self.registry_environment = connector, folder, registry_environment
        self.common = {"connector": connector, "prefill_tp": prefill_tp, "decode_tp": decode_tp}
        self.engines = []
        # The side that keeps the other's addresses, and that other side.
        self.asker, self.asked = ("prefill", "decode") if connector == "ascend-layerwise" else ("decode", "prefill")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for engine in self.engines:
            engine.kill()

    def start(self, role, *, plugin=True, environment=None, **changes):
        name = f"{role}-{len(self.engines)}"
        shape = Shape(
            role=role,
            engine_id=name,
            port=free_port(),
            group_port=free_port(),
            seed=next(_seeds),
            log=str(self.folder / f"{name}.log"),
            **self.common | changes,
        )
        switch = {"KVREGISTRY_PLUGINS": SWITCH} if plugin else {}
        return self._add(Engine(name, shape, self.registry_environment | switch | (environment or {})))

    def restart(self, engine, *, same_id):
        """Ends an engine with kill -9, and starts it again on the same ports with other bytes."""
        engine.kill()
        engine_id = engine.shape.engine_id if same_id else f"{engine.name}-{uuid.uuid4().hex}"
        shape = dataclasses.replace(engine.shape, engine_id=engine_id, group_port=free_port(), seed=next(_seeds))
        return self._add(Engine(engine.name, shape, engine.environment))

    def _add(self, engine):
        self.engines.append(engine)
        return engine


@dataclasses.dataclass
class Result:
    outcome: str
    """"right" or "wrong" for the bytes that were loaded, "failed", or "waiting"."""
    seconds: float


def transfer(one, other, timeout=WAIT_TIMEOUT):
    """Moves one request's KV between a prefill and a decode, given in either order. A dead one is sent nothing."""
    return finish(*begin(one, other), timeout)


def begin(one, other):
    prefill, decode = (one, other) if one.shape.role == "prefill" else (other, one)
    for engine in (one, other):
        engine.started()
    request = uuid.uuid4().hex
    legs = [(prefill, "send", decode), (decode, "receive", prefill)]
    if prefill.shape.connector == "ascend-layerwise":
        legs.reverse()
    for engine, command, peer in legs:
        began = time.monotonic()
        if engine.alive:
            engine.ask(command, request, peer.shape)
    return prefill, decode, request, began


def finish(prefill, decode, request, began, timeout=WAIT_TIMEOUT):
    outcomes, times = zip(*decode.ask("outcome", request, timeout), strict=True)
    loaded = np.concatenate(decode.ask("take"), axis=4)
    if set(outcomes) != {"loaded"}:
        return Result("failed" if "failed" in outcomes else "waiting", max(times) - began)
    wanted = random_cache(prefill.shape.seed, prefill.shape.block_size)[:, :, MOVED]
    return Result("right" if np.array_equal(loaded, wanted) else "wrong", max(times) - began)
