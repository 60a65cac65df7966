import json
import os
import subprocess
from pathlib import Path

import pytest
import trustme

import kvregistry as k
from fault_proxy import FaultProxy
from kvregistry import _files
from registry_process import RegistryProcess, binary, eventually

VECTORS = json.loads((Path(__file__).parents[2] / "testdata/client-files.json").read_text())


@pytest.mark.parametrize(
    ("kind", "case"),
    [pytest.param(kind, case, id=f"{kind}: {case['name']}") for kind in ("token", "servers") for case in VECTORS[kind]],
)
def test_shared_vectors(tmp_path, kind, case):
    path = tmp_path / "file"
    path.write_bytes(bytes.fromhex(case.get("hex", "")) + case.get("text", "").encode())
    if "error" in case:
        with pytest.raises(k.Invalid) as caught:
            getattr(_files, kind)(str(path))
        assert caught.value.detail == f"reading the {kind} in {path}: {case['error']}"
    else:
        assert getattr(_files, kind)(str(path)).get() == case["value"]


@pytest.mark.parametrize("case", VECTORS["list"], ids=lambda case: case["name"])
def test_shared_vectors_of_an_argument(case):
    if "error" in case:
        with pytest.raises(k.Invalid) as caught:
            k.Client(case["text"])
        assert caught.value.detail == case["error"]
    else:
        assert _files.parse_servers(case["text"]) == case["value"]


def write_old(path, text):
    """Writes a file that counts at once, as it seems to have been left alone."""
    path.write_text(text)
    os.utime(path, (0, 0))


def test_a_file_that_is_bad_or_being_written_keeps_the_value(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(_files, "_QUIET_SECONDS", 3600)
    path = tmp_path / "token"
    with pytest.raises(k.Invalid, match="No such file"):
        k.Client(token_file=path)
    path.write_text("first")
    token = _files.token(str(path))
    path.write_text("sec")
    assert token.poll() == "first"
    write_old(path, "")
    assert [token.poll(), token.poll()] == ["first", "first"]
    assert caplog.text.count("keeping the previous token") == 1
    write_old(path, "second")
    assert token.poll() == "second"


def test_an_argument_wins_over_a_variable_and_a_file_over_a_value(tmp_path, monkeypatch, registry, proxy):
    (tmp_path / "servers").write_text(proxy.url)
    monkeypatch.setenv("KVREGISTRY_SERVER", registry.url)
    monkeypatch.setenv("KVREGISTRY_SERVER_FILE", str(tmp_path / "servers"))
    with k.Client(registry.url) as client:
        client.engines()
    assert proxy.requests == []
    with k.Client() as client:
        client.engines()
    assert len(proxy.requests) == 1


@pytest.mark.slow
def test_a_watch_moves_when_its_server_is_no_longer_listed(tmp_path, registry, proxy):
    path = tmp_path / "servers"
    path.write_text(proxy.url)
    with FaultProxy(registry.url) as second, k.Client(server_file=path) as client, k.Table(client) as table:
        table.wait(timeout=60)
        path.write_text(second.url)
        eventually(lambda: "/watch" in str(second.requests))
        client.engines()
        assert len(proxy.requests) == 1


def test_a_token_and_certificates_are_rotated(tmp_path, caplog):
    right, wrong = trustme.CA(), trustme.CA()
    names = ("server-ca.pem", "server.pem", "ca.pem", "own.pem", "tokens", "token")
    server_ca, server, ca, own, tokens, token = (tmp_path / name for name in names)
    right.cert_pem.write_to_path(server_ca)
    right.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)

    def trust(authority):
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("engine.example").private_key_and_cert_chain_pem.write_to_path(own)

    command = [binary(), "token", "--file", tokens, "--name", "r", "--role", "router", "--namespace", "default"]
    secret = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    trust(wrong)
    token.write_text("withdrawn")
    flags = ["--tokens", tokens, "--tls-cert", server, "--tls-key", server, "--tls-client-ca", server_ca]
    with (
        RegistryProcess(tmp_path / "data", *flags) as registry,
        k.Client(registry.url, token_file=token, ca_cert=ca, client_cert=own, timeout=30) as client,
    ):

        def refusal():
            client.close()
            try:
                client.engines()
            except k.RegistryError as error:
                return type(error)
            return None

        assert refusal() is k.Unavailable
        trust(right)
        assert refusal() is k.Unauthenticated
        token.write_text(secret)
        eventually(lambda: refusal() is None)
        ca.write_text(ca.read_text()[:-100])
        assert [refusal(), refusal()] == [None, None]
    assert caplog.text.count("keeping the previous certificates") == 1
    assert "kvr_" not in caplog.text
