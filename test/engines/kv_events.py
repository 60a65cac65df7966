"""Dynamo's indexer and llm-d's picker, which both follow one fleet's KV events, and what they must know."""

import contextlib
import json
import random
import time
from pathlib import Path

from fleet import Fleet, Program, Server, send
from llmd import PROGRAMS, from_the_manual
from serving import START_TIMEOUT, complete, get

from ports import free_port
from registry_process import ROOT

PAGE = "kv-events.md"
INDEXERS = {8090: "http://127.0.0.1:8090", 8091: "http://127.0.0.1:8091"}
SUBSCRIBERS = len(INDEXERS) + 1
# Two blocks of the largest size that an engine here has, and the one token that is never cached.
PROMPT_TOKENS = 257
_random = random.Random(0)


def new_prompts(count):
    return [_random.choices(range(1000, 30000), k=PROMPT_TOKENS) for _ in range(count)]


def connections_to(port):
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return sum(local.endswith(f":{port:04X}") and state == "01" for _, local, _, state, *_ in rows)


class CacheAware(Fleet):
    """Everything is started by the manual's own commands."""

    def start(self, model, engine_type="vllm"):
        self.start_registry()
        self.model, self.engines, self.feeds = model, [], []
        replacements = {"/etc/llm-d": str(self.directory), "Qwen/Qwen3-8B": model, "Type: vllm": f"Type: {engine_type}"}
        for config in (ROOT / "deploy" / "llm-d").iterdir():
            text = config.read_text()
            for old, new in replacements.items():
                text = text.replace(old, new)
            (self.directory / config.name).write_text(text)
        (self.directory / "vllm").symlink_to(Path(__file__).with_name("publishing_stand_in.py"))
        self.stand_in = [PROGRAMS["python"], self.directory / "vllm", "serve", model]
        # The prompts are token ids already, so a stand-in can tokenize for the picker.
        self.own(Server(self, "tokenizer", [*self.stand_in, *self.events_flag()], 8000, {})).await_healthy()
        self.indexers = {port: self.start_indexer(port) for port in INDEXERS}
        self.start_feeds()
        self.feeds[0].eventually((self.directory / "endpoints.yaml").exists)
        self.picker = self._run("epp", {"/etc/llm-d": self.directory})
        self._run("envoy", {"/etc/llm-d": self.directory})
        return self

    def _run(self, start, replacements):
        log = self.directory / f"{start}-{time.monotonic_ns()}.log"
        return self.own(Program(log, from_the_manual(start, replacements, PAGE), self.env))

    def start_indexer(self, port):
        return self._run("python -m dynamo.indexer", {"8090": port})

    def start_feeds(self):
        self.feeds = [
            self._run("kvregistry feed llm-d", {"/etc/llm-d": self.directory}),
            self._run("kvregistry feed dynamo-indexer", {INDEXERS[8090]: ",".join(INDEXERS.values())}),
        ]

    def kill_feeds(self):
        for feed in self.feeds:
            feed.kill()

    def events_flag(self):
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{free_port()}"}
        return ["--kv-events-config", json.dumps(config | {"topic": f"kv@engine@{self.model}"})]

    def body(self, prompt):
        return {"model": self.model, "prompt": prompt, "max_tokens": 1}

    def holders(self, prompt, indexer):
        """Returns the event endpoints of the instances in which an indexer finds the whole prompt."""
        sockets = {str(w["instance_id"]): w["endpoints"]["0"] for w in json.loads(get(f"{indexer}/workers"))}
        with send(f"{indexer}/query", {"model_name": self.model, "token_ids": prompt}) as reply:
            scores = json.load(reply)["scores"]
        return {sockets.get(instance) for instance, ranks in scores.items() if ranks["0"] == PROMPT_TOKENS - 1}

    def indexed(self, prompt, engine):
        """Reports whether each indexer has the prompt in this engine alone."""
        (source,) = engine.summary().kv_events
        with contextlib.suppress(OSError):
            return all(self.holders(prompt, indexer) == {source.endpoint} for indexer in INDEXERS.values())


class Scenarios:
    """They share one fleet, in order. A subclass says what its engines are, and gives the fixture `fleet`."""

    engines: int
    prompts_each: int

    def launch(self, fleet):
        """Returns an engine's command, without its KV events, and its variables."""
        raise NotImplementedError

    def served(self, engine):
        """Returns how many requests a boot has served."""
        raise NotImplementedError

    def picked(self, fleet, prompt):
        """Sends a prompt through llm-d, and returns the engine that got it."""
        before = {engine: self.served(engine) for engine in fleet.engines}
        complete("http://127.0.0.1:8080", fleet.body(prompt))
        (engine,) = fleet.picker.eventually(lambda: [e for e in fleet.engines if self.served(e) > before[e]])
        return engine

    def await_subscribed(self, fleet, engine):
        """A subscriber misses what was published before it connected."""
        boot = engine.await_state("ready", timeout=START_TIMEOUT)
        port = int(boot.kv_events[0].endpoint.rpartition(":")[2])
        fleet.picker.eventually(lambda: boot.boot_id in (fleet.directory / "endpoints.yaml").read_text())
        fleet.picker.eventually(lambda: connections_to(port) >= SUBSCRIBERS)
        time.sleep(1)  # ZMQ sends a subscription after it has connected, and nothing shows its arrival.

    def fill(self, fleet, engine, count):
        prompts = new_prompts(count)
        for prompt in prompts:
            complete(engine.url, fleet.body(prompt))
        fleet.picker.eventually(lambda: fleet.indexed(prompts[-1], engine))
        return prompts

    def check_held(self, fleet, what, held):
        pairs = [(engine, prompt) for engine, prompts in held.items() for prompt in prompts]
        indexed = sum(bool(fleet.indexed(prompt, engine)) for engine, prompt in pairs)
        routed = sum(self.picked(fleet, prompt) is engine for engine, prompt in pairs)
        print(f"\nmeasured: {what}: of {len(pairs)} prompts, the indexers place {indexed} and llm-d routes {routed}")
        assert indexed == routed == len(pairs)

    def fill_all(self, fleet):
        return {engine: self.fill(fleet, engine, self.prompts_each) for engine in fleet.engines}

    def test_each_prompt_goes_to_the_engine_that_holds_it(self, fleet):
        for number in range(self.engines):
            command, env = self.launch(fleet)
            fleet.engines.append(fleet.engine(f"engine-{number}", [*command, *fleet.events_flag()], env))
        for engine in fleet.engines:
            self.await_subscribed(fleet, engine)
        assert {engine.summary().role for engine in fleet.engines} == {"both"}
        self.check_held(fleet, "engines on one host", self.fill_all(fleet))

    def restart(self, fleet, meanwhile=lambda old_prompts, engine: None):
        """Kills an engine, and requires that its next boot has none of the old blocks and all of the new."""
        dead, rival = fleet.engines[:2]
        old = self.fill(fleet, dead, 2 * self.prompts_each)
        # llm-d prefers the rival's half of an old prompt only if it has forgotten who held the whole.
        for prompt in old:
            complete(rival.url, fleet.body(prompt[: PROMPT_TOKENS // 2 + 1]))
        dead.crash()
        dead.wait()
        fleet.engines[0] = engine = dead.again()
        engine.await_state("ready", timeout=START_TIMEOUT)
        meanwhile(old, engine)
        self.await_subscribed(fleet, engine)
        matches = sum(any(fleet.holders(prompt, indexer) for indexer in INDEXERS.values()) for prompt in old)
        misled = sum(self.picked(fleet, prompt) is not rival for prompt in old)
        print(f"\nmeasured: of {len(old)} old prompts, {matches} match in an indexer and {misled} mislead llm-d")
        assert matches == misled == 0
        self.check_held(fleet, "the new boot", {engine: self.fill(fleet, engine, 2 * self.prompts_each)})

    def test_after_kill_9_no_old_block_matches_and_every_new_one_does(self, fleet):
        self.restart(fleet)

    def test_so_it_is_when_the_feeds_were_away_for_the_restart(self, fleet):
        def control(old_prompts, engine):
            assert all(fleet.indexed(prompt, engine) for prompt in old_prompts)
            fleet.start_feeds()

        fleet.kill_feeds()
        self.restart(fleet, control)

    def test_a_restart_of_the_feeds_and_an_outage_of_the_registry_drop_no_index(self, fleet):
        held = self.fill_all(fleet)
        fleet.kill_feeds()
        fleet.start_feeds()
        time.sleep(3)  # The feeds take a step each second.
        fleet.registry.stop()
        try:
            time.sleep(8)
            fleet.kill_feeds()
            fleet.start_feeds()
            time.sleep(8)  # Both together are longer than the leases' TTL.
        finally:
            fleet.registry.start(settle="10s")
        fleet.feeds[1].eventually(lambda: fleet.client.engines().settled)
        time.sleep(3)
        self.check_held(fleet, "after an outage", held)

    def test_an_indexer_that_restarts_is_refilled_and_keeps_a_drained_engine_and_a_strangers(self, fleet):
        engine, stranger = fleet.engines[0], {"instance_id": 7, "model_name": "another", "block_size": 16}
        send(f"{INDEXERS[8091]}/register", stranger | {"endpoint": f"tcp://127.0.0.1:{free_port()}"}).close()
        fleet.indexers[8090].kill()
        fleet.indexers[8090] = fleet.start_indexer(8090)
        self.await_subscribed(fleet, engine)
        prompts = self.fill(fleet, engine, self.prompts_each)
        boot = engine.summary()
        fleet.client.drain(boot.name)
        fleet.picker.eventually(lambda: boot.boot_id not in (fleet.directory / "endpoints.yaml").read_text())
        time.sleep(3)
        assert all(fleet.indexed(prompt, engine) for prompt in prompts)
        assert 7 in [worker["instance_id"] for worker in json.loads(get(f"{INDEXERS[8091]}/workers"))]
