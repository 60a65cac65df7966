"""Refusing and dropping peers, with a real registry and a stand-in for vLLM's worker."""

import json
import queue
import threading
import urllib.request
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm_stand_ins import config, declare

import kvregistry
from kvregistry.plugins.core.hooks import Changes
from kvregistry.plugins.core.peers import PeerRefused
from kvregistry.plugins.vllm.nixl.guard import Guard, handshake_is_isolated
from kvregistry.plugins.vllm.nixl.side_channel import SideChannel
from registry_process import eventually


class StandInWorker:
    def __init__(self):
        self._remote_agents, self._handshake_futures, self._recving_metadata = {}, {}, {}
        self._handshake_lock = threading.RLock()
        self._failed_recv_reqs = queue.Queue()
        self.tp_rank = 0
        self.dropped = []

    def _nixl_handshake(self, host, port, remote_tp_size, expected_engine_id):
        self._remote_agents[expected_engine_id] = {}

    def _read_blocks_for_req(self, req_id, meta):
        self._recving_metadata[req_id] = meta

    def _cleanup_remote_engine(self, engine_id, *, log_eviction=True):
        del self._remote_agents[engine_id]
        self.dropped.append(engine_id)

    def get_transfer_results(self):
        return "results"

    def meet(self, engine_id):
        self._nixl_handshake("127.0.0.1", 5600, 1, engine_id)

    def read(self, req_id, engine_id):
        self._read_blocks_for_req(req_id, SimpleNamespace(remote=SimpleNamespace(engine_id=engine_id)))


def boot(client, name, engine_id, ttl=300, **options):
    """Registers once, and never renews."""
    settings, spec, workers = declare(config({"name": name}, **options), engine_id)
    client.register(name, spec, workers, boot_id=settings.boot_id, lease=str(uuid.uuid4()), ttl=ttl)
    return settings


def list_as_starting(registry, client, name):
    """Does what an agent does before its engine registers."""
    body = {"boot_id": str(uuid.uuid4()), "lease": str(uuid.uuid4()), "ttl_seconds": 300, "provisional": True}
    url = f"{registry.url}/v1/namespaces/{client.namespace}/engines/{name}"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}, method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).close()
    assert client.engine(name).reason == "starting"


@pytest.fixture
def guarded():
    guards, changes = [], Changes()

    def guarded(client):
        worker = StandInWorker()
        settings = replace(boot(client, "d", "d-1", kv_role="kv_consumer"), connect_ahead=0)
        guards.append(Guard(worker, settings, SideChannel(None, None), lambda: None, changes, client))
        eventually(lambda: guards[-1].peers._own)
        return worker, guards[-1]

    yield guarded
    changes.close()


def test_an_idle_worker_drops_a_superseded_peer_and_then_refuses_it(client, guarded):
    worker, _ = guarded(client)
    boot(client, "p", "p-1")
    boot(client, "q", "q-1")
    worker.meet("p-1")
    worker.meet("q-1")
    boot(client, "p", "p-2")
    assert eventually(lambda: worker.dropped) == ["p-1"]
    with pytest.raises(PeerRefused, match="p-1: superseded"):
        worker.meet("p-1")
    worker.meet("p-2")
    assert worker._remote_agents.keys() == {"p-2", "q-1"}


def test_new_reads_fail_at_once_and_the_drop_waits_for_the_old_ones(client, guarded):
    worker, guard = guarded(client)
    boot(client, "p", "p-1")
    worker.meet("p-1")
    worker.read("early", "p-1")
    boot(client, "p", "p-2")
    eventually(lambda: guard._pending_drops)

    worker.read("late", "p-1")
    assert worker._failed_recv_reqs.get_nowait() == "late"
    assert worker.get_transfer_results() == "results"
    assert (list(worker._recving_metadata), worker.dropped) == (["early"], [])

    worker._recving_metadata.clear()
    worker.get_transfer_results()
    worker.get_transfer_results()
    assert worker.dropped == ["p-1"]


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_peer_that_ends_during_its_handshake_is_dropped_afterwards(client, guarded, succeeds):
    worker, guard = guarded(client)
    boot(client, "p", "p-1")
    worker._handshake_futures["p-1"] = object()
    boot(client, "p", "p-2")
    eventually(lambda: guard._pending_drops)
    worker.get_transfer_results()

    del worker._handshake_futures["p-1"]
    if succeeds:
        worker._remote_agents["p-1"] = {}
    worker.get_transfer_results()
    assert (worker.dropped, guard._pending_drops) == (["p-1"] * succeeds, {})


def test_an_expired_peer_is_dropped_but_not_refused_until_it_is_replaced(client, guarded):
    worker, _ = guarded(client)
    boot(client, "p", "p-1", ttl=2)
    worker._remote_agents["p-1"] = {}
    eventually(lambda: worker.dropped)
    worker.meet("p-1")
    boot(client, "p", "p-2")
    eventually(lambda: worker.dropped == ["p-1", "p-1"])
    with pytest.raises(PeerRefused, match="superseded"):
        worker.meet("p-1")


def test_an_incompatible_peer_is_refused_with_the_reason_and_an_unknown_one_is_not(client, guarded):
    worker, _ = guarded(client)
    boot(client, "p", "p-1", served_as="other")
    with pytest.raises(PeerRefused, match=r"incompatible.*other"):
        worker.meet("p-1")
    worker.meet("stock")
    assert worker._remote_agents.keys() == {"stock"}


@pytest.mark.parametrize("other", [{"layout": "LBNHC"}, {"attention_backend": "CPU_ATTN"}])
def test_a_handshake_that_turns_on_a_conversion_for_all_peers_is_not_isolated(other):
    _, own, _ = declare(config({"name": "d"}))
    assert handshake_is_isolated(own, replace(own, kv=replace(own.kv, block_size=32)))
    assert not handshake_is_isolated(own, replace(own, kv=replace(own.kv, **other)))


def test_a_peer_that_ended_before_the_watch_began_is_refused(client, guarded):
    boot(client, "p", "p-1")
    boot(client, "p", "p-2")
    client.evict("p", client.engine("p").boot_id)
    worker, _ = guarded(client)
    for engine_id, reason in [("p-1", "superseded"), ("p-2", "evicted")]:
        with pytest.raises(PeerRefused, match=reason):
            worker.meet(engine_id)


def test_a_live_peer_is_not_refused_for_the_end_of_the_askers_own_boot(client, guarded):
    worker, _ = guarded(client)
    boot(client, "p", "p-1")
    client.evict("d", client.engine("d").boot_id)
    worker.meet("p-1")
    assert "p-1" in worker._remote_agents


def test_a_peer_is_dropped_and_refused_once_its_successor_is_starting(registry, client, guarded):
    worker, _ = guarded(client)
    boot(client, "p", "p-1")
    worker.meet("p-1")
    list_as_starting(registry, client, "p")
    assert eventually(lambda: worker.dropped) == ["p-1"]
    with pytest.raises(PeerRefused, match="p-1: superseded"):
        worker.meet("p-1")
    worker.meet("p-2")
    assert worker._remote_agents.keys() == {"p-2"}


def test_an_asker_that_is_starting_refuses_only_peers_that_have_ended(registry, client, guarded):
    boot(client, "p", "p-1")
    boot(client, "p", "p-2")
    worker, _ = guarded(client)
    list_as_starting(registry, client, "d")
    worker.meet("p-2")
    with pytest.raises(PeerRefused, match="superseded"):
        worker.meet("p-1")
    assert worker._remote_agents.keys() == {"p-2"}


def test_nothing_is_dropped_or_refused_with_the_registry_away(own_registry, guarded):
    client = kvregistry.Client(own_registry.url, timeout=30)
    worker, guard = guarded(client)
    boot(client, "p", "p-1")
    worker.meet("p-1")
    own_registry.kill()
    worker.meet("p-2")
    eventually(lambda: guard.peers.watch.table.error)
    worker.meet("p-3")
    worker.read("r", "p-1")
    worker.get_transfer_results()
    assert (worker._remote_agents.keys(), list(worker._recving_metadata)) == ({"p-1", "p-2", "p-3"}, ["r"])


def test_a_drop_that_fails_does_not_reach_the_engines_loop(client, guarded, caplog):
    worker, guard = guarded(client)
    boot(client, "p", "p-1")
    worker.meet("p-1")
    worker.read("r", "p-1")
    worker._cleanup_remote_engine = lambda *args, **kwargs: 1 / 0
    boot(client, "p", "p-2")
    eventually(lambda: guard._pending_drops)
    worker._recving_metadata.clear()
    assert worker.get_transfer_results() == "results"
    assert "could not drop peer p-1" in caplog.text
