"""What an engine publishes, as a real registry takes it."""

import contextlib
import socket
from types import SimpleNamespace

import pytest
from vllm_stand_ins import config, declare

from kvregistry import Rank
from kvregistry.plugins.core.publisher import Publisher
from registry_process import eventually


@contextlib.contextmanager
def published(client, *declared):
    with contextlib.closing(Publisher(client, *declared)) as publisher:
        publisher.start()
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


def test_labels_and_an_uneven_pipeline_split_are_published(client, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "10,20")
    engine = config({"name": "p", "labels": {"zone": "a"}}, pipeline_parallel_size=2)
    with published(client, *declare(engine, keys=[(0, 0), (1, 0)])) as summary:
        assert (summary.labels, summary.parallel.pp_layers) == ({"zone": "a"}, (10, 20))


@pytest.mark.parametrize(("revision", "verdict"), [("main", "pairs"), ("b968826", "doubtful")])
def test_the_default_revision_is_main(client, revision, verdict):
    with (
        published(client, *declare(config({"name": "p"}, revision=revision))),
        published(client, *declare(config({"name": "d"}, kv_role="kv_consumer"), "d")),
    ):
        assert client.plan("p", "d").verdict == verdict


@pytest.mark.parametrize("hybrid", [True, False])
def test_a_prefill_with_pipeline_stages_pairs(client, hybrid):
    prefill = config({"name": "p"}, pipeline_parallel_size=2)
    with (
        published(client, *declare(prefill, keys=[(0, 0), (1, 0)], hybrid=hybrid)),
        published(client, *declare(config({"name": "d"}, kv_role="kv_consumer"), "d", hybrid=hybrid)),
    ):
        assert client.plan("p", "d").verdict == "pairs"


def test_engines_on_different_fabrics_do_not_pair(client):
    with (
        published(client, *declare(config({"name": "p", "fabric": "ib-1"}))),
        published(client, *declare(config({"name": "d", "fabric": "ib-2"}, kv_role="kv_consumer"), "d")),
    ):
        assert not client.plan("p", "d").compatible


def test_a_cache_format_that_only_some_processes_report_keeps_no_pair_apart(client):
    prefill, decode = config({"name": "p"}), config({"name": "d"}, kv_role="kv_consumer")
    prefill.cache_config.cache_dtype, decode.cache_config.cache_dtype = "fp8_ds_mla", "fp8"
    with published(client, *declare(prefill)), published(client, *declare(decode, "d")):
        assert client.plan("p", "d").verdict == "pairs"


def speculation(method, model=None, revision=None, **hashed):
    return SimpleNamespace(method=method, model=model, revision=revision, **hashed)


@pytest.mark.parametrize(
    ("speculative", "draft"),
    [
        (None, ("none", "")),
        (speculation("draft_model", "org/small", uses_target_hidden_states=False), ("none", "")),
        (speculation("mtp", "org/m", uses_target_hidden_states=True), ("mtp", "")),
        (speculation("eagle3", "org/e", "main", uses_target_hidden_states=True), ("eagle3", "org/e")),
        (speculation("eagle3", "org/e", "v2", use_eagle=lambda: True), ("eagle3", "org/e@v2")),
    ],
)
def test_a_draft_is_published_if_the_peer_must_share_it(client, speculative, draft):
    engine = config({"name": "p"})
    engine.speculative_config = speculative
    with published(client, *declare(engine)) as summary:
        assert (summary.kv.draft, summary.kv.draft_model) == draft


SNAPSHOT = "/cache/hub/models--org--m/snapshots/12fd25f"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["org/m"], "org/m"),
        (["--model=org/m"], "org/m"),
        ([SNAPSHOT], SNAPSHOT),
        ([SNAPSHOT, "--tokenizer", "org/m"], SNAPSHOT),
    ],
)
def test_an_offline_engine_names_its_model_as_its_api_server_does(client, monkeypatch, words, name):
    monkeypatch.setattr("sys.argv", ["vllm", "serve", *words])
    engine = config({"name": "p"})
    engine.model_config.model = engine.model_config.served_model_name = SNAPSHOT
    with published(client, *declare(engine)) as summary:
        assert (summary.model.name, summary.kv.model_path) == (name, name)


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
