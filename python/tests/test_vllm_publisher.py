"""What an engine publishes, as a real registry takes it."""

import contextlib
import socket

import pytest
from vllm_stand_ins import config, declare

from kvregistry import Rank
from kvregistry.vllm._publisher import Publisher
from registry_process import eventually


@contextlib.contextmanager
def published(client, *declared):
    with contextlib.closing(Publisher(client, *declared)) as publisher:
        yield publisher.registration.wait(60)


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [
        (
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            {(1, 1): Rank(pp=1, tp=1), (0, 0): Rank(), (0, 1): Rank(tp=1), (1, 0): Rank(pp=1)},
        ),
        ({"prefill_context_parallel_size": 2}, {(0, 0): Rank()}),
        (
            {"prefill_context_parallel_size": 2, "decode_context_parallel_size": 2},
            {(0, 0): Rank(), (0, 1): Rank(pcp=1)},
        ),
    ],
    ids=["tp and pp", "replicated pcp", "sharded pcp"],
)
def test_the_ranks_that_vllm_reports_make_a_complete_engine(client, sizes, ranks):
    with published(client, *declare(config({"name": "p"}, **sizes), keys=ranks)) as engine:
        assert engine.state == "ready"
        assert {w.rank: (w.payload, w.kv_base_addrs) for w in client.lookup("p").workers} == {
            rank: (f"{stage}/{key}".encode(), (2**63 + key,)) for (stage, key), rank in ranks.items()
        }


def test_labels_and_an_uneven_pipeline_split_are_published(client):
    engine = config({"name": "p", "labels": {"zone": "a"}}, pipeline_parallel_size=2)
    with published(client, *declare(engine, keys=[(0, 0), (1, 0)], pp_partition="10,20")) as summary:
        assert (summary.labels, summary.parallel.pp_layers) == ({"zone": "a"}, (10, 20))


@pytest.mark.parametrize(("revision", "compatible"), [("main", True), ("b968826", False)])
def test_the_default_revision_pairs_with_main_and_no_other(client, revision, compatible):
    with (
        published(client, *declare(config({"name": "p"}, revision=revision))),
        published(client, *declare(config({"name": "d"}, kv_role="kv_consumer"), "d")),
    ):
        assert client.plan("p", "d").compatible is compatible


def test_an_engine_is_ready_only_while_its_api_server_listens(client):
    with socket.socket() as api:
        api.bind(("127.0.0.1", 0))  # as vLLM does, long before it listens
        endpoint = f"http://127.0.0.1:{api.getsockname()[1]}"
        with published(client, *declare(config({"name": "p", "endpoint": endpoint}))) as engine:
            assert engine.state == "unready"
            api.listen()
            eventually(lambda: client.engine("p").state == "ready")
            api.shutdown(socket.SHUT_RDWR)
            eventually(lambda: client.engine("p").state == "unready")
    assert client.engine("p").reason == "stopped"


def test_the_probe_can_be_turned_off(client):
    with socket.socket() as api:
        api.bind(("127.0.0.1", 0))
        given = {"name": "p", "endpoint": f"http://127.0.0.1:{api.getsockname()[1]}", "probe_endpoint": False}
        with published(client, *declare(config(given))) as engine:
            assert engine.state == "ready"
