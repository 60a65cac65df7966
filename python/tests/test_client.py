import contextlib
import dataclasses
import os
import pickle
import socket
import ssl
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

import kvregistry as k
from registry_process import RegistryProcess, binary
from samples import Boot, spec, worker


def ids():
    return {"boot_id": str(uuid.uuid4()), "lease": str(uuid.uuid4())}


@contextlib.contextmanager
def impostor(*parts, pause=0.0):
    """Stands in for something that is not a registry, and sends these bytes to whoever asks."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as peer, contextlib.suppress(OSError):
                    peer.recv(1 << 16)
                    for part in parts:
                        peer.sendall(part)
                        time.sleep(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def http(status, body, headers=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\nConnection: close\r\n{headers}\r\n{body}".encode()


def test_every_field_comes_back_as_it_was_sent(client):
    sent = k.Spec(
        role="both",
        connector="mooncake",
        endpoint="http://[2001:db8::1]:8100",
        model=k.Model("org/модель & co", "b968826", 36, 8, mla=False),
        kv=k.KV(dtype="bfloat16", block_size=16, layout="HND", hash="9f2c"),
        parallel=k.Parallel(pp_layers=(36,), dp_offset=3),
        labels={"zone": "a&b=c d"},
        bootstrap=k.HostPort("2001:db8::1", 8998),
        features=("replicated_heads",),
        extra={"big": 2**63 + 1},
    )
    rank = worker(2**64 - 1, host="2001:db8::1", block_lens=(7,), payload=os.urandom(5 << 20), memory_epoch=2)
    client.register("p", sent, [rank], **ids())
    found = client.lookup("p")
    assert found.workers == (rank,)
    assert k.Spec(**{f.name: getattr(found.engine, f.name) for f in dataclasses.fields(k.Spec)}) == sent
    assert client.engines(model=sent.model.name, labels=sent.labels).engines == (found.engine,)
    assert client.engines(labels={"zone": "a"}).engines == ()
    with pytest.raises(k.NotModified):
        client.lookup("p", etag=found.etag)


def test_each_route_answers(client):
    old = Boot(client, "p")
    p, d = Boot(client, "p", tp=2, dp=2, endpoint="http://192.0.2.10:8100"), Boot(client, "d", role="decode", tp=4)
    assert client.renew(p.lease) == k.Renewed(ttl_seconds=300, seq=1)
    assert [(b.boot_id, b.reason) for b in client.history("p")] == [(p.id, ""), (old.id, "superseded")]
    assert [w.rank for w in client.lookup("p", dp=1).workers] == [k.Rank(dp=1), k.Rank(dp=1, tp=1)]
    assert len(client.ranks("p")) == 4
    assert [e.name for e in client.engines(pairs_with="d").engines] == ["p"]
    assert [e.name for e in client.engines(engine_id=p.engine_id(1)).engines] == ["p"]
    assert [(link.producer.tp, link.consumer.tp) for link in client.plan("p", "d").links] == [
        (0, 0), (0, 1), (1, 2), (1, 3),
    ]  # fmt: skip
    (source,) = client.handshake(consumer="d", peer_engine_id=p.engine_id(1), tp=3).workers
    assert (source.rank, source.action, source.layers, source.links) == (k.Rank(dp=1, tp=1), "transfer", (0, 4), 2)
    targets = client.handshake(producer="p", consumer="d", asker="producer", tp=1, peer_dp=0).workers
    assert [w.rank.tp for w in targets] == [2, 3]
    assert client.transfer("p", "d", producer_dp=1).producer.dp == 1
    assert [t["targets"] for t in client.targets(role="prefill")] == [["192.0.2.10:8100"]]
    assert client.namespaces()[client.namespace]["ready"] == 2
    assert client.status()["etcd"]["embedded"]
    assert client.drain("p", reason="upgrade").drain.reason == "upgrade"
    assert client.undrain("p").state == "ready"
    client.evict("p", p.id)
    d.stop()
    assert [e.reason for e in client.engines(state="down").engines] == ["stopped", "evicted"]


def test_refusals_are_typed_and_carry_their_facts(client):
    def refusal(kind, call, *args, **kwargs):
        with pytest.raises(kind) as caught:
            call(*args, **kwargs)
        return pickle.loads(pickle.dumps(caught.value))  # as between an engine's processes

    old = Boot(client, "p")
    p = Boot(client, "p", tp=2, ranks=[0])
    assert refusal(k.Superseded, old.publish).current_boot_id == p.id
    assert refusal(k.Incomplete, client.lookup, "p").missing == (k.Rank(tp=1),)
    assert refusal(k.NotFound, client.lookup, "nobody").settled
    refusal(k.LeaseNotFound, client.renew, str(uuid.uuid4()))
    sibling = {"boot_id": p.id, "lease": str(uuid.uuid4())}
    refusal(k.RankConflict, client.register, "p", p.spec, [worker()], **sibling)
    refusal(k.SpecConflict, client.register, "p", spec(tp=4), [worker(tp=1)], **sibling)
    assert "workers[0].host" in str(refusal(k.Invalid, client.register, "x", spec(), [worker(host="0.0.0.0")], **ids()))
    refusal(k.TooLarge, client.register, "x", spec(), [worker(payload=bytes(30 << 20))], **ids())
    Boot(client, "d", role="decode", tp=2, model="other")
    refusal(k.NotRoutable, client.transfer, "p", "d")
    p.publish()
    refusal(k.VersionChanged, client.lookup, "p", version="0")
    assert [r.code for r in refusal(k.Incompatible, client.transfer, "p", "d").reasons] == ["model_mismatch"]
    p.stop("crashed")
    assert refusal(k.Down, client.lookup, "p").reason == "crashed"


def test_a_waiting_lookup_returns_when_the_last_rank_comes(client, proxy, proxied):
    p = Boot(client, "p", tp=2, ranks=[0])
    with ThreadPoolExecutor() as pool, proxy.hold_requests("workers") as gate:
        waiting = pool.submit(proxied.lookup, "p", wait=50)
        gate.await_catch()
        gate.open()
        p.publish()
        assert len(waiting.result().workers) == 2


@pytest.mark.parametrize(
    "reply",
    [
        http(404, "<html>no such page</html>"),
        http(502, '{"message": "bad gateway"}'),
        http(200, "<html>welcome</html>"),
        http(200, '{"engine": 7}'),
        http(200, "[]"),
        http(503, '{"code": "unavailable", "detail": "no etcd"}'),
        b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{}",
        b"SSH-2.0\r\n",
        b"",
    ],
)
def test_a_broken_server_is_unavailable_and_the_next_one_answers(registry, client, reply):
    p = Boot(client, "p")
    with impostor(reply) as url:
        with pytest.raises(k.Unavailable, match=url):
            k.Client(url).lookup("p")
        with k.Client(f"{url}, {registry.url}/", namespace=client.namespace) as both:
            assert both.lookup("p").engine.boot_id == p.id


def test_a_stale_answer_stands_only_if_no_replica_has_a_fresh_one(registry, client):
    p = Boot(client, "p")
    body = (
        '{"engine": {"name": "p", "boot_id": "old", "state": "ready", "role": "both", "model": {"name": "m"}, "x": 1}}'
    )
    with impostor(http(200, body, "Kvregistry-Stale: 7\r\n")) as url:
        alone = k.Client(url).lookup("p")
        assert (alone.engine.boot_id, alone.stale, alone.settled) == ("old", True, False)
        with k.Client([url, registry.url], namespace=client.namespace) as both:
            assert both.lookup("p").engine.boot_id == p.id


def test_the_deadline_covers_a_reply_that_trickles():
    with impostor(*(bytes([b]) for b in http(200, "{}".ljust(300))), pause=0.05) as url:  # noqa: SIM117
        with pytest.raises(k.Unavailable, match="timed out"):
            k.Client(url, timeout=0.5).status()


def test_an_unknown_code_and_retry_after_reach_the_caller():
    with impostor(http(429, '{"code": "novel", "detail": "d"}', "Retry-After: 3\r\n")) as url:  # noqa: SIM117
        with pytest.raises(k.RegistryError) as caught:
            k.Client(url).status()
    assert (str(caught.value), caught.value.retry_after) == ("novel: d", 3)


def test_an_error_does_not_show_the_lease(proxy, proxied):
    proxy.go_away()
    lease = str(uuid.uuid4())
    with pytest.raises(k.Unavailable) as caught:
        proxied.renew(lease)
    assert lease not in str(caught.value)


def test_a_connection_that_the_server_closed_is_replaced(proxy, proxied):
    proxied.status()
    proxy.go_away()
    proxy.come_back()
    assert proxied.engines().engines == ()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"server": ""}, "server"),
        ({"server": "ftp://127.0.0.1"}, "server"),
        ({"server": "http://127.0.0.1:port"}, "server"),
        ({"server": "http://127.0.0.1/a?b"}, "server"),
        ({"server": "http://me:secret@127.0.0.1"}, "credentials"),
        ({"namespace": "../other"}, "namespace"),
        ({"token": "secret\r\nX-Other: 1"}, "token"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"server": "https://127.0.0.1", "ca_cert": "absent.pem"}, "ca_cert"),
        ({"server": "https://127.0.0.1", "client_key": "key.pem"}, "client_cert"),
    ],
)
def test_a_bad_setting_is_named(settings, named):
    with pytest.raises(k.Invalid, match=named) as caught:
        k.Client(**settings)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["", "..", "a/workers", "a?state=all", "a\n", None])
def test_a_name_cannot_change_the_route(client, name):
    with pytest.raises(k.Invalid, match="name is"):
        client.engine(name)


def test_settings_come_from_the_environment_and_proxies_do_not(monkeypatch, registry, client, proxy):
    Boot(client, "p")
    monkeypatch.setenv("KVREGISTRY_SERVER", registry.url.replace("http://127.0.0.1", "localhost") + "\n")
    monkeypatch.setenv("KVREGISTRY_NAMESPACE", client.namespace)
    monkeypatch.setenv("http_proxy", proxy.url)
    with k.Client() as configured:
        assert configured.engine("p").name == "p"
    assert proxy.requests == []


def test_tokens_and_mutual_tls(tmp_path):
    authority = trustme.CA()
    ca, server, own = (tmp_path / name for name in ("ca.pem", "server.pem", "client.pem"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
    authority.issue_cert("engine.example").private_key_and_cert_chain_pem.write_to_path(own)
    tokens = tmp_path / "tokens"

    def token(role):
        command = [binary(), "token", "--file", tokens, "--name", role, "--role", role, "--namespace", "default"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    reader, writer = token("router"), token("worker")
    flags = ["--tokens", tokens, "--tls-cert", server, "--tls-key", server, "--tls-client-ca", ca]
    with RegistryProcess(tmp_path / "data", *flags) as registry:
        tls = {"ca_cert": ca, "client_cert": own, "timeout": 30}
        with k.Table(k.Client(registry.url, token=reader, **tls)) as table:
            payload = os.urandom(1 << 20)
            with k.Registration(k.Client(registry.url, token=writer, **tls), "p", spec(), [worker(payload=payload)]):
                table.wait(table.ready, 60)
                assert k.Client(registry.url, token=writer, **tls).lookup("p").workers[0].payload == payload
        with pytest.raises(k.Forbidden):
            Boot(k.Client(registry.url, token=reader, **tls), "p")
        with k.Table(k.Client(registry.url, **tls)) as table, pytest.raises(k.Unauthenticated):
            table.wait(timeout=60)
        with pytest.raises(k.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            k.Client(registry.url, token=reader, client_cert=own).engines()


def test_a_watch_and_a_lookup_can_be_narrow_and_lean(client):
    Boot(client, "chosen"), Boot(client, "other")
    snapshot = next(iter(client.watch(engines=["chosen"], lean=True)))
    assert [(engine.name, engine.replicas) for engine in snapshot.engines] == [("chosen", ())]
    lean = client.lookup("other", lean=True)
    assert (lean.engine.hosts, lean.workers) == ((), client.lookup("other").workers)


def test_a_new_connection_resumes_the_tls_session(tmp_path, monkeypatch):
    authority, ca, server = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
    resumed, close = [], ssl.SSLSocket.close
    monkeypatch.setattr(ssl.SSLSocket, "close", lambda sock: (resumed.append(sock.session_reused), close(sock)))
    with RegistryProcess(tmp_path / "data", "--tls-cert", server, "--tls-key", server) as registry:
        client = k.Client(registry.url, ca_cert=ca)
        for _ in range(3):
            client.engines()
            client.close()
    assert resumed == [False, True, True]


def test_kv_event_sources_come_back_by_rank(client):
    first = k.KVEventSource(endpoint="tcp://192.0.2.10:5557", replay_endpoint="tcp://192.0.2.10:6557", block_size=16)
    second = k.KVEventSource(endpoint="tcp://192.0.2.10:5558", dp=1, topic="kv@e0@m")
    Boot(client, "e0", role="both", dp=2, workerless=True, kv_events=(second, first))
    assert client.engine("e0").kv_events == (first, second)
