"""The FlagCX plug-in against the real server, on a stand-in for the connector: FlagCX needs a vendor's device."""

import sys
import uuid
from types import SimpleNamespace

import pytest
import vllm_stand_ins

from kvregistry.plugins.core.peers import PeerRefused
from kvregistry.plugins.vllm import flagcx
from registry_process import eventually


class StandInWorker:
    def __init__(self, config, rpc_port):
        self.vllm_config, self.kv_cache_config = config, SimpleNamespace(kv_cache_groups=[None])
        self.kv_role, self.engine_id = config.kv_transfer_config.kv_role, config.kv_transfer_config.engine_id
        self.hostname, self.rpc_port, self.side_channel_port, self.tp_rank = "127.0.0.1", rpc_port, 8998, 0
        self.kv_caches_base_addr, self.block_len_per_layer, self.kv_cache_layout = [rpc_port << 20], [4096], "HND"
        self.session_conns, self.called = {}, []
        self.while_waiting = lambda: None

    def start_load_kv(self, metadata):
        self.called += metadata.reqs_to_recv

    def get_finished(self):
        return None, None

    def _send_kv_to_decode(self, meta):
        self.while_waiting()
        self._get_conn(f"{meta.remote_hostname}:{meta.remote_port}")

    def _get_conn(self, session):
        return self.session_conns.setdefault(session, object())


class FlagCXConnector:
    def __init__(self, worker):
        self.connector_worker = worker

    def register_kv_caches(self, kv_caches):
        pass

    def get_block_ids_with_load_errors(self):
        return set()

    def shutdown(self):
        pass


@pytest.fixture
def start(client, env, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.24.0"))
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    started = []

    def start(name, kv_role, rpc_port, block_size=16, **sizes):
        boot_id = str(uuid.uuid4())
        monkeypatch.setenv("KVREGISTRY_BOOT_ID", boot_id)
        config = vllm_stand_ins.config({"name": name}, kv_role=kv_role, engine_id=boot_id, **sizes)
        config.cache_config.block_size = block_size
        config.model_config.is_hybrid = config.model_config.is_attention_free = False
        started.append(flagcx.extend(FlagCXConnector)(StandInWorker(config, rpc_port)))
        started[-1].register_kv_caches({})
        eventually(lambda: boot_id in [engine.boot_id for engine in client.engines().engines])
        return started[-1]

    yield start
    for connector in started:
        connector.shutdown()


def call(prefill, rpc_port):
    prefill.connector_worker._send_kv_to_decode(SimpleNamespace(remote_hostname="127.0.0.1", remote_port=rpc_port))


def load(decode, blocks):
    """Returns the requests that finished loading, and the blocks that failed to."""
    request = SimpleNamespace(remote_host="127.0.0.1", remote_port=8998, local_block_ids=blocks)
    decode.connector_worker.start_load_kv(SimpleNamespace(reqs_to_recv={"r": request}))
    return decode.connector_worker.get_finished()[1], decode.get_block_ids_with_load_errors()


def watch_of(prefill):
    return prefill._kvregistry._callers._peers.watch


def test_both_roles_publish_what_a_handshake_and_a_router_need(client, start):
    start("p", "kv_producer", 15001)
    start("d", "kv_consumer", 15002)
    (worker,) = client.handshake(producer="p", consumer="d", asker="producer").workers
    assert (worker.ports, worker.kv_base_addrs) == ({"rpc": 15002}, (15002 << 20,))
    leg = client.transfer("p", "d").consumer.body["kv_transfer_params"]
    assert (leg["remote_host"], leg["remote_port"]) == ("127.0.0.1", 8998)


def test_a_prefill_refuses_a_decode_that_ended_while_it_waited_but_not_the_ports_next_owner(start):
    prefill, decode = start("p", "kv_producer", 15001), start("d", "kv_consumer", 15002)
    worker = prefill.connector_worker
    eventually(lambda: watch_of(prefill).find("127.0.0.1:15002"))
    call(prefill, 15002)
    assert list(worker.session_conns) == ["127.0.0.1:15002"]

    def end():
        decode.shutdown()
        eventually(lambda: not worker.session_conns and watch_of(prefill).table.settled)

    worker.while_waiting = end
    with pytest.raises(PeerRefused, match=r"stopped: boot .* of d"):
        call(prefill, 15002)
    assert not worker.session_conns

    call(prefill, 15002)
    assert list(worker.session_conns) == ["127.0.0.1:15002"]


def test_both_sides_refuse_an_incompatible_peer(start, caplog):
    prefill, decode = start("p", "kv_producer", 15001), start("d", "kv_consumer", 15002, block_size=32)
    eventually(lambda: watch_of(prefill).find("127.0.0.1:15002"))
    with pytest.raises(PeerRefused, match="d is incompatible: kv_mismatch"):
        call(prefill, 15002)
    assert eventually(lambda: load(decode, [[1]])[0]) == {"r"}
    assert "p is incompatible: kv_mismatch" in caplog.text


def test_a_decode_fails_a_load_from_a_dead_prefill_until_another_has_its_address(start, caplog):
    prefill, decode = start("p", "kv_producer", 15001), start("d", "kv_consumer", 15002)
    called = decode.connector_worker.called
    eventually(lambda: decode._kvregistry._prefills.watch.find("127.0.0.1:8998"))
    assert (load(decode, [[1, 2]]), called) == ((None, set()), ["r"])

    prefill.shutdown()
    eventually(lambda: load(decode, [[1, 2]]) == ({"r"}, {1, 2}))
    assert "stopped: boot" in caplog.text
    called.clear()
    assert (load(decode, []), called) == ((None, set()), [])

    start("p", "kv_producer", 15003)
    eventually(lambda: load(decode, [[1, 2]]) == (None, set()))
    assert called == ["r"]


def test_ranks_that_only_pcp_tells_apart_run_as_stock(client, start, monkeypatch):
    monkeypatch.setenv("KVREGISTRY_NAME", "p")
    monkeypatch.setattr("atexit.register", lambda close: None)
    prefill = start("p", "kv_producer", 15001, prefill_context_parallel_size=2)
    assert "_get_conn" not in vars(prefill.connector_worker)
    assert client.engine("p").provisional
    assert "runs as stock: it does not support prefill context parallelism" in client.engine("p").warnings[0]
