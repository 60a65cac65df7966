"""The shipped batch scripts on real Slurm, with real routers and stand-in engines."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import Job, User, eventually
from fleet import send
from serving import get
from stand_in import BODY, Load

import kvregistry
from kvregistry import Client

DONE = ("COMPLETED", 0)
ROUTER_OF = {"sglang": "sglang-router", "vllm": "vllm-router"}
STACKS = [*ROUTER_OF.items(), ("sglang", "smg")]
TP_FLAG = {"sglang": "--tp-size", "vllm": "--tensor-parallel-size"}


def engine(user: User, kind: str, role: str, options: str = "", flags: str = "", **variables: str) -> Job:
    return user.sbatch(
        f"--gpus-per-node 2 --mem 4G {options}", f"engine.sbatch {kind} {role} stand-in {flags}", **variables
    )


def router(user: User, kind: str, options: str = "") -> Job:
    """Retries would hide a request that failed."""
    return user.sbatch(options, f"router.sbatch {kind} --disable-retries --disable-circuit-breaker")


def await_state(registry: Client, name: str, state: str) -> kvregistry.Summary:
    def reached() -> kvregistry.Summary | None:
        with contextlib.suppress(kvregistry.NotFound):
            summary = registry.engine(name)
            return summary if summary.state == state else None
        return None

    summary = eventually(reached)
    assert summary
    return summary


def url(user: User) -> str:
    return (user.directory / "router.url").read_text().strip()


def ask(user: User, body: dict[str, object]) -> None:
    """Each request goes to the URL that the file has then."""
    with send(f"{url(user)}/v1/completions", body) as reply:
        if json.load(reply)["choices"][0]["text"] != "decode":
            raise OSError("the answer is not a decoder's")


def await_serving(user: User, engines: int) -> None:
    def serves() -> bool:
        with contextlib.suppress(OSError):
            if len(json.loads(get(f"{url(user)}/workers"))["workers"]) == engines:
                ask(user, BODY)
                return True
        return False

    eventually(serves)


@contextlib.contextmanager
def traffic(user: User, engines: int) -> Iterator[Load]:
    await_serving(user, engines)
    with Load(lambda body: ask(user, body), clients=16, pause=0.1) as load:
        await_more(load)
        yield load
        await_more(load)


def await_more(load: Load) -> None:
    sent = len(load.sent)
    eventually(lambda: len(load.sent) > sent + 32)


@pytest.mark.parametrize("kind", ROUTER_OF)
def test_no_request_fails_across_a_time_limit(user: User, registry: Client, kind: str) -> None:
    router(user, ROUTER_OF[kind])
    for role in ("prefill", "decode"):
        await_state(registry, f"engine-{engine(user, kind, role).id}", "ready")
    limited = [
        engine(user, kind, "prefill", "--time 3"),
        engine(user, kind, "decode", "--time 3 --nodes 2", f"{TP_FLAG[kind]} 2"),
    ]
    with traffic(user, 4) as load:
        ready = [await_state(registry, f"engine-{job.id}", "ready") for job in limited]
        assert [len(summary.nodes) for summary in ready] == [1, 2]
        assert all(int(get(f"{summary.endpoint}/served")) > 0 for summary in ready)
        assert [job.await_end() for job in limited] == [DONE, DONE]
    assert load.failures == []
    assert [await_state(registry, summary.name, "down").reason for summary in ready] == ["stopped", "stopped"]


@pytest.mark.parametrize(("kind", "routed_by"), STACKS)
def test_successors_take_over_from_the_only_engines_and_router(
    user: User, registry: Client, kind: str, routed_by: str
) -> None:
    def submit(**variables: str) -> list[Job]:
        engines = [engine(user, kind, role, "--job-name llm", **variables) for role in ("prefill", "decode")]
        return [*engines, router(user, routed_by)]

    old = submit()
    with traffic(user, 2) as load:
        before = url(user)
        new = submit(STAND_IN_LOAD_SECONDS="20")
        for job in new[:2]:
            await_state(registry, f"llm-{job.id}", "ready")
        assert [registry.engine(f"llm-{job.id}").state for job in old[:2]] == ["ready", "ready"]
        assert [job.await_end() for job in old] == [DONE] * 3
    assert load.failures == []
    assert url(user) != before
    assert [job.field("State") for job in new] == ["RUNNING"] * 3


def test_a_successor_that_cannot_serve_drains_nothing(user: User, registry: Client) -> None:
    prefill = engine(user, "sglang", "prefill", "--job-name p", "--revision A")
    await_state(registry, f"p-{prefill.id}", "ready")
    crashed = engine(user, "sglang", "prefill", "--job-name p", STAND_IN_EXIT_CODE="7", HANDOVER_SECONDS="0")
    unpaired = engine(user, "sglang", "prefill", "--job-name p", "--revision B", HANDOVER_SECONDS="0")
    await_state(registry, f"p-{unpaired.id}", "ready")
    assert crashed.await_end() == ("FAILED", 7)
    assert await_state(registry, f"p-{crashed.id}", "down").reason == "crashed"

    # A handover that starts later, and waits longer, is over before the check.
    decoders = [engine(user, "sglang", "decode", "--job-name d", "--revision A") for _ in range(2)]
    assert decoders[0].await_end() == DONE
    assert registry.engine(f"p-{prefill.id}").state == "ready"

    engine(user, "sglang", "decode", "--job-name d", "--revision B")
    assert prefill.await_end() == DONE


def test_a_successor_that_fails_a_real_request_drains_nothing(user: User, registry: Client) -> None:
    router(user, "sglang-router")
    engine(user, "sglang", "prefill")
    old = engine(user, "sglang", "decode", "--job-name d")
    with traffic(user, 2) as load:
        hung = engine(user, "sglang", "decode", "--job-name d", STAND_IN_REQUEST_SECONDS="600")
        await_state(registry, f"d-{hung.id}", "ready")
        # A handover that starts later, and waits longer, is over before the check.
        others = [engine(user, "sglang", "prefill", "--job-name p", HANDOVER_SECONDS="25") for _ in range(2)]
        assert others[0].await_end() == DONE
        assert registry.engine(f"d-{old.id}").state == "ready"
    assert load.failures == []


def test_each_task_of_an_array_is_an_engine_and_succeeds_its_own_index(user: User, registry: Client) -> None:
    router(user, "sglang-router")
    unnamed = [engine(user, "sglang", "decode") for _ in range(2)]
    old = engine(user, "sglang", "prefill", "--job-name p --array 0-2")
    with traffic(user, 5) as load:
        new = engine(user, "sglang", "prefill", "--job-name p --array 0,2")
        assert [Job(user.cluster, f"{old.id}_{index}").await_end() for index in (0, 2)] == [DONE, DONE]
    assert load.failures == []
    expected = {f"p-{old.id}_1", f"p-{new.id}_0", f"p-{new.id}_2", *(f"engine-{job.id}" for job in unnamed)}
    assert {summary.name for summary in registry.engines(state="ready").engines} == expected


def test_the_signal_drains_and_a_plain_scancel_cannot(user: User, registry: Client) -> None:
    router(user, "sglang-router")
    engine(user, "sglang", "prefill")
    signalled, cancelled, _ = (engine(user, "sglang", "decode") for _ in range(3))
    with traffic(user, 4) as load:
        signalled.drain()
        await_state(registry, f"engine-{signalled.id}", "draining")
        signalled.drain()
        assert signalled.await_end() == DONE
        await_more(load)
        assert load.failures == []

        user.cluster.run("scancel", cancelled.id)
        assert cancelled.await_end()[0] == "CANCELLED"
        assert await_state(registry, f"engine-{cancelled.id}", "down").reason == "stopped"
    assert load.failures


@pytest.mark.parametrize(("kind", "routed_by"), STACKS)
def test_a_routers_last_request_finishes(user: User, registry: Client, kind: str, routed_by: str) -> None:
    job = router(user, routed_by)
    engine(user, kind, "prefill")
    decode = await_state(registry, f"engine-{engine(user, kind, 'decode', STAND_IN_REQUEST_SECONDS='6').id}", "ready")
    await_serving(user, 2)
    before = get(f"{decode.endpoint}/served")
    with ThreadPoolExecutor() as pool:
        request = pool.submit(ask, user, BODY)
        eventually(lambda: get(f"{decode.endpoint}/served") != before)
        job.drain()
        request.result()
    assert job.await_end() == DONE
    assert not (user.directory / "router.url").exists()


@pytest.mark.parametrize(("kind", "engines_code", "jobs_code"), [("sglang", "7", 7), ("vllm", "0", 1)])
def test_a_crash_on_one_node_ends_the_job_with_its_code(
    user: User, kind: str, engines_code: str, jobs_code: int
) -> None:
    job = engine(user, kind, "decode", "--nodes 3", STAND_IN_EXIT_CODE=engines_code)
    assert job.await_end() == ("FAILED", jobs_code)


def test_a_requeued_job_is_a_new_boot_of_its_engine(user: User, registry: Client) -> None:
    job = user.sbatch("--nodes 2", "engine.sbatch decode stand-in --tp-size 16")
    name = f"engine-{job.id}"

    def requeue(*reasons: str) -> str:
        user.cluster.run("scontrol", "requeue", job.id)
        assert await_state(registry, name, "down").reason in reasons
        eventually(lambda: job.field("State") == "PENDING")
        # Slurm refuses a start in the same second as the last end.
        user.cluster.run("scontrol", "update", f"job={job.id}", "starttime=now+5")
        return await_state(registry, name, "ready").boot_id

    # Slurm's SIGTERM can end an engine before it reaches the agent.
    boots = {await_state(registry, name, "ready").boot_id, requeue("stopped", "crashed")}
    job.drain()
    assert job.await_end() == DONE
    assert len(boots | {requeue("stopped")}) == 3


def test_a_job_drains_and_ends_while_the_registry_is_away(user: User, registry: Client) -> None:
    job = engine(user, "vllm", "decode", "--job-name d")
    await_state(registry, f"d-{job.id}", "ready")
    user.cluster.registry.kill()
    try:
        job.drain()
        assert job.await_end() == DONE
    finally:
        user.cluster.start_registry()


@pytest.mark.parametrize("script", ["engine.sbatch", "engine.sbatch vllm both stand-in", "router.sbatch envoy"])
def test_wrong_arguments_fail_the_job_with_the_usage(user: User, script: str) -> None:
    job = user.sbatch("", script)
    assert job.await_end() == ("FAILED", 2)
    assert "usage:" in (user.directory / f"slurm-{job.id}.out").read_text()
