"""The SGLang plug-in's two sides against the real server, on a stand-in for the KV manager.

These are the cases that real engines cannot show on a CPU, or only in minutes. test/engines has the others.
"""

import collections
import dataclasses
import importlib
import socket
import sys
import threading
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest

from kvregistry import HostPort, Model, Parallel, Rank
from kvregistry.plugins.core.hooks import Changes
from kvregistry.plugins.core.settings import Settings
from kvregistry.plugins.sglang import ending
from registry_process import eventually
from samples import spec, worker


def stand_in_manager():
    manager = mock.MagicMock(
        connection_pool={},
        prefill_info_table={},
        decode_kv_args_table={},
        addr_to_rooms_tracker=collections.defaultdict(set),
        _socket_cache={},
        _socket_send_locks={},
        _monitor_cache={},
    )
    manager.try_ensure_parallel_info.side_effect = lambda key: manager.prefill_info_table.setdefault(key, mock.Mock())
    manager._connect.side_effect = lambda endpoint, is_ipv6: manager._socket_cache.setdefault(endpoint, mock.Mock())
    return manager


def register(client, name, role, *, zmq=1, bootstrap=8998, tp=1, dcp=1, ttl=300):
    declared = dataclasses.replace(
        spec(role, connector="sglang", bootstrap=HostPort("127.0.0.1", bootstrap) if role == "prefill" else None),
        model=Model("m", layers=4, kv_heads=1, mla=True),
        parallel=Parallel(tp=tp, dcp=dcp),
    )
    workers = [worker(tp=rank, host="127.0.0.1", ports={"zmq": zmq + rank, "rpc": 1}) for rank in range(tp)]
    boot = SimpleNamespace(id=str(uuid.uuid4()), lease=str(uuid.uuid4()))
    boot.publish = lambda: client.register(name, declared, workers, boot_id=boot.id, lease=boot.lease, ttl=ttl)
    boot.publish()
    return boot


@pytest.fixture
def attach(client, env, monkeypatch):
    """Registers an engine named "own", and returns its side of the plug-in and its manager."""
    monkeypatch.setitem(sys.modules, "sglang.srt.disaggregation.base.conn", mock.Mock())
    for key, value in env.items():
        monkeypatch.setenv(key, value)

    def attach(role, **sizes):
        module = importlib.import_module(f"kvregistry.plugins.sglang.{role}")
        monkeypatch.setattr(module, "require", lambda target, hooks: None)
        manager, settings = (
            stand_in_manager(),
            Settings(name="own", role=role, boot_id=register(client, "own", role, **sizes).id),
        )
        if role == "decode":
            side = module.Prefills(manager, manager.receiver_class, settings, Rank(), changes)
        else:
            side = module.Decoders(manager, settings, Rank(), changes)
        changes.callback(side.detach)
        eventually(lambda: side.peers._own)
        return side, manager

    with Changes() as changes:
        yield attach


@pytest.mark.parametrize(("dcp", "introductions"), [(1, 1), (8, 0)])
def test_a_decoder_with_dcp_does_not_introduce_itself_before_a_request(client, attach, dcp, introductions):
    side, manager = attach("decode", tp=8, dcp=dcp)
    register(client, "p", "prefill", tp=8)
    assert client.plan("p", "own").verdict == "pairs"
    eventually(lambda: side.peers.watch.find("127.0.0.1:8998"))
    assert len(side.peers._wanted()) == introductions
    eventually(lambda: manager.receiver_class.call_count == introductions)


def test_a_prefill_connects_ahead_without_the_transfer_engine(client, attach):
    _, manager = attach("prefill")
    register(client, "d", "decode", zmq=7000)
    eventually(lambda: "tcp://127.0.0.1:7000" in manager._socket_cache)
    assert [name for name, _, _ in manager.method_calls] == ["_connect"]


def test_a_prefill_serves_on_when_a_second_one_with_its_bootstrap_port_has_stopped(client, attach):
    side, manager = attach("decode")
    key = "127.0.0.1:8998"
    register(client, "first", "prefill", zmq=7000)
    eventually(lambda: key in manager.prefill_info_table)
    second = register(client, "second", "prefill", zmq=7001)
    eventually(lambda: side.peers.watch.find(key) is None)
    client.release(second.lease)
    assert eventually(lambda: side.route(key, Rank()))["rank_port"] == 7000
    assert manager.try_ensure_parallel_info(key)
    manager._handle_node_failure.assert_not_called()


@pytest.fixture
def live_rank(monkeypatch):
    """A port that answers until it is closed, and counts its probes. Every probe is past the fatal silence."""
    monkeypatch.setattr(ending, "_FATAL_SILENCE", 0)
    monkeypatch.setattr(ending, "_LONGEST_PAUSE", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener


def probers():
    return [thread for thread in threading.enumerate() if thread.name == "kvregistry-drop"]


def test_an_evicted_decoder_is_dropped_however_long_it_lives_on(client, attach, live_rank):
    _, manager = attach("prefill")
    boot = register(client, "d", "decode", zmq=live_rank.getsockname()[1])
    eventually(lambda: manager._socket_cache)
    client.evict("d", boot.id)
    for _ in range(5):
        live_rank.accept()[0].close()
    assert manager._socket_cache
    live_rank.close()
    eventually(lambda: not manager._socket_cache)


def test_the_probes_end_when_an_expired_decoder_returns(client, attach, live_rank):
    _, manager = attach("prefill")
    eventually(lambda: not probers())
    boot = register(client, "d", "decode", zmq=live_rank.getsockname()[1], ttl=2)
    live_rank.accept()[0].close()

    def has_returned():
        boot.publish()
        return not probers()

    eventually(has_returned)
    assert manager._socket_cache
