"""A rollout and its way back on real SGLang, behind sglang-router with its default retries and circuit breakers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet import Engine, Fleet
from serving import START_TIMEOUT, question
from sglang_recipe import ROUTER, SGLang
from traffic import Failed, answer

_CLIENTS = 3
# Short requests with short pauses, so that some fall into each switch.
_BODY = question("apple") | {"prompt": "The river runs past the old", "max_tokens": 2}
_PAUSE = 0.05


def start_pool(fleet: Fleet, recipe: SGLang, name: str) -> list[Engine]:
    """The two pools have different page sizes, so a mixed pair would fail."""
    engines = []
    for role in ("prefill", "decode"):
        command, env = recipe.launch(role, mismatched=name == "new")
        # The rig shortens the agent's delay, which here must be the default.
        engines.append(fleet.engine(f"{name}-{role}", command, env | {"KVREGISTRY_DRAIN_DELAY": "5s"}))
    return engines


def await_ready(engines: list[Engine]) -> None:
    for engine in engines:
        engine.await_state("ready", timeout=START_TIMEOUT)


def test_a_rollout_and_its_way_back_fail_no_request(tmp_path: Path) -> None:
    with Fleet(tmp_path) as fleet:
        fleet.start(*ROUTER, defaults=True)
        recipe = SGLang(fleet)
        old = start_pool(fleet, recipe, "old")
        await_ready(old)
        fleet.await_routed(*old)
        expected = answer(fleet.router, _BODY)
        new = start_pool(fleet, recipe, "new")
        await_ready(new)
        for engine in new:
            fleet.await_held_back(engine)

        outcomes: list[str | Failed] = []
        stop = threading.Event()

        def client() -> None:
            while not stop.wait(_PAUSE):
                try:
                    outcomes.append(answer(fleet.router, _BODY))
                except Failed as error:
                    outcomes.append(error)

        def await_serving(engines: list[Engine]) -> None:
            fleet.await_routed(*engines)
            goal = len(outcomes) + 10 * _CLIENTS
            fleet.feed.eventually(lambda: len(outcomes) >= goal)

        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(_CLIENTS)]
            try:
                await_serving(old)
                for leaving, coming in ((old, new), (new, old)):
                    for engine in leaving:
                        fleet.client.drain(engine.summary().name)
                    await_serving(coming)
                    for engine in leaving:
                        fleet.client.undrain(engine.summary().name)
                    await_ready(leaving)
                for engine in old:
                    engine.process.terminate()
                await_serving(new)
            finally:
                stop.set()
        for finished in clients:
            finished.result()

        failures = [outcome for outcome in outcomes if outcome != expected]
        print(f"\nmeasured: {len(failures)} of {len(outcomes)} requests failed in three switches")
        assert failures == [], fleet.feed.log()
        assert fleet.feed.log().count("switching pools") == 3, fleet.feed.log()
