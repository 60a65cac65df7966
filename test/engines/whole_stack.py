"""What the whole stack must do with any engine: a registry, agents with no flags, plug-ins, a feed and a router.

An engine's test file describes it in a subclass of Recipe, gives a module-scoped fixture `stack` that enters
Stack(recipe, fleet), and subclasses Scenarios under a name that starts with Test. The scenarios share one fleet,
in order, and boot 14 engines in all.
"""

import abc
import statistics
import time

from fleet import Engine, Fleet, Server
from serving import START_TIMEOUT, complete, question
from traffic import Traffic, answers_of

from installation import outdated

_WARM_REQUESTS = 9
# The handshake is as large a part of this request as it can be. It fills no block, so no cache speeds up a repeat.
_BRIEF = question("apple") | {"prompt": "The river runs past the old", "max_tokens": 2}


class Recipe(abc.ABC):
    """What differs between engines."""

    @abc.abstractmethod
    def launch(self, role: str | None, mismatched: bool = False) -> tuple[list, dict[str, str]]:
        """Returns a command without --host and --port, and its variables. Any other ports in them are free ones.

        role is "prefill", "decode", or None for an engine that does both itself. A mismatched engine pairs with no
        other. The variables make the plug-ins' entry points visible, as installation.installed() does.
        """

    @abc.abstractmethod
    def ask(self, prefill: Server, decode: Server, body: dict) -> str:
        """Sends a request through this pair as a router would, and returns the text."""

    @abc.abstractmethod
    def warm_up(self, prefill: Server, body: dict) -> None:
        """Makes a prefill engine compute a request that involves no decoder."""

    @abc.abstractmethod
    def is_connected(self, prefill: Engine, decode: Engine) -> bool:
        """Reports whether the handshake of these two boots is done. It must not cause one."""


class Stack:
    """Starts a prefill and a decode engine, a stock decoder outside the registry, and a single engine for reference."""

    def __init__(self, recipe: Recipe, fleet: Fleet) -> None:
        self.recipe, self.fleet = recipe, fleet
        self.prefills: list[Engine] = []
        self.decodes: list[Engine] = []

    def __enter__(self) -> "Stack":
        single = self.fleet.server("single", *self.recipe.launch(None))
        self.stock = self.fleet.server("stock-decode", *self.recipe.launch("decode"))
        self.add("prefill")
        self.add("decode")
        self.expected = answers_of(single.await_healthy().url)
        assert len(set(self.expected.values())) == len(self.expected), "a swap of two requests' KV would go unseen"
        self._brief_answer = complete(single.url, _BRIEF)
        single.kill()
        self.stock.await_healthy()
        self.await_serving()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for server in (self.stock, *self.prefills, *self.decodes):
            server.kill()

    def add(self, role: str, *, untested: bool = False) -> Engine:
        """With untested, the installed package's table lacks the engine's release."""
        engines = self.prefills if role == "prefill" else self.decodes
        command, env = self.recipe.launch(role)
        if untested:
            env |= {"PYTHONPATH": f"{outdated(self.fleet.directory)}:{env['PYTHONPATH']}", "KVREGISTRY_PLUGINS": "on"}
        engines.append(self.fleet.engine(f"{role}-{'untested' if untested else len(engines)}", command, env))
        return engines[-1]

    def await_serving(self) -> None:
        for engine in self.prefills + self.decodes:
            engine.await_state("ready", timeout=START_TIMEOUT)
        self.fleet.await_routed(*self.prefills, *self.decodes)

    def traffic(self) -> Traffic:
        return Traffic(self.fleet.router, self.expected)

    def measure_first_request(self, event: str, prefill: Engine) -> None:
        """Prints the time of each decoder's first request with a new prefill boot, over that of its later ones."""
        ours = self.decodes[0]
        ours.eventually(lambda: self.recipe.is_connected(prefill, ours))
        for _ in range(3):
            self.recipe.warm_up(prefill, _BRIEF)

        def seconds(via: Engine, decode: Server) -> float:
            start = time.perf_counter()
            text = self.recipe.ask(via, decode, _BRIEF)
            took = time.perf_counter() - start
            assert text == self._brief_answer
            return took

        for label, decode in (("the plug-in", ours), ("stock", self.stock)):
            for _ in range(3):  # Only the pair is new, not the decoder.
                seconds(self.prefills[0], decode)
            first = seconds(prefill, decode)
            warm = statistics.median(seconds(prefill, decode) for _ in range(_WARM_REQUESTS))
            print(
                f"\nmeasured: first request after {event}, with {label}: "
                f"{first / warm:.2f} of a warm one ({first * 1000:.0f} ms and {warm * 1000:.0f} ms)"
            )

    def check_a_crash_fails_only_requests_in_flight(self, victim: Engine) -> None:
        with self.traffic() as traffic:
            traffic.begin_stream()
            killed = time.monotonic()
            victim.crash()
            self.fleet.await_routed(*(engine for engine in self.prefills + self.decodes if engine is not victim))
            removed = time.monotonic()
            traffic.await_more()
        assert victim.await_end()["reason"] == "crashed"
        assert [failure for failure in traffic.failures() if failure.ended < killed or failure.sent > removed] == []


class Scenarios:
    def test_both_roles_publish_their_ranks_with_addresses(self, stack: Stack) -> None:
        for engine in stack.prefills + stack.decodes:
            found = stack.fleet.client.lookup(engine.summary().name)
            assert (found.engine.boot_id, found.engine.warnings) == (engine.seen()[0].boot_id, ())
            assert found.workers
            assert found.engine.model.weights
            assert all(worker.kv_base_addrs and worker.ports for worker in found.workers)

    def test_a_new_prefill_is_connected_before_its_first_request(self, stack: Stack) -> None:
        prefill = stack.add("prefill")
        stack.await_serving()
        stack.measure_first_request("a scale-up", prefill)

    def test_kill_9_of_a_prefill_fails_only_requests_in_flight(self, stack: Stack) -> None:
        stack.check_a_crash_fails_only_requests_in_flight(stack.prefills[1])

    def test_a_restarted_prefill_is_connected_before_its_first_request(self, stack: Stack) -> None:
        stack.prefills[1] = stack.prefills[1].again()
        stack.await_serving()
        stack.measure_first_request("a restart", stack.prefills[1])
        stack.stock.kill()

    def test_scaling_up_and_a_mismatched_engine_fail_no_request(self, stack: Stack) -> None:
        fleet = stack.fleet
        with stack.traffic() as traffic:
            misfit = fleet.engine("misfit", *stack.recipe.launch("prefill", mismatched=True))
            stack.add("decode")
            traffic.begin_stream()
            name = misfit.await_state("ready", timeout=START_TIMEOUT).name
            fleet.await_held_back(misfit)
            stack.await_serving()
            traffic.await_more()
        assert not fleet.client.plan(name, stack.decodes[0].summary().name).compatible
        misfit.kill()
        assert traffic.failures() == []

    def test_rolling_every_engine_fails_no_request(self, stack: Stack) -> None:
        with stack.traffic() as traffic:
            for i in range(2):
                old = stack.prefills[i], stack.decodes[i]
                traffic.begin_stream()
                for engine in old:
                    engine.process.terminate()
                assert [engine.await_end()["reason"] for engine in old] == ["stopped", "stopped"]
                stack.prefills[i], stack.decodes[i] = (engine.again() for engine in old)
                stack.await_serving()
                traffic.await_more()
        assert traffic.failures() == []

    def test_stopping_the_registry_fails_no_request(self, stack: Stack) -> None:
        engines = stack.prefills + stack.decodes
        boots = [engine.summary().boot_id for engine in engines]
        with stack.traffic() as traffic:
            traffic.begin_stream()
            stack.fleet.registry.stop()
            try:
                time.sleep(15)  # Longer than the leases' TTL, and than a watch may be silent.
                traffic.await_more()
            finally:
                stack.fleet.registry.start(settle="10s")
            stack.await_serving()
            traffic.await_more()
        assert traffic.failures() == []
        assert [engine.summary().boot_id for engine in engines] == boots

    def test_kill_9_of_a_decoder_fails_only_requests_in_flight(self, stack: Stack) -> None:
        stack.check_a_crash_fails_only_requests_in_flight(stack.decodes[1])

    def test_a_release_that_the_table_lacks_serves_as_stock(self, stack: Stack) -> None:
        weights = stack.prefills[0].summary().model.weights
        for engine in stack.prefills + stack.decodes:
            engine.process.terminate()
            engine.wait()
        stack.prefills, stack.decodes = [], []
        pair = [stack.add(role, untested=True) for role in ("prefill", "decode")]
        stack.await_serving()
        with stack.traffic() as traffic:
            traffic.await_more()
        assert traffic.failures() == []
        for engine in pair:
            summary = engine.summary()
            (warning,) = summary.warnings
            assert "runs as stock: it was tested with" in warning
            assert summary.model.weights == weights
            assert "kvregistry: registering" not in engine.log()
