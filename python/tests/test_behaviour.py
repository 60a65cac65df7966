"""Runs testdata/clients.json, which testdata/README.md describes, against stand-in replicas."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import kvregistry as k
from registry_process import ROOT, eventually
from samples import spec, worker

TABLE = json.loads((ROOT / "testdata" / "clients.json").read_text(encoding="utf-8"))
ENGINE = {"namespace": "default", "name": "expired", "boot_id": "b", "generation": 1, "role": "prefill"} | {
    "model": {"name": "m"},
    "state": "down",
    "reason": "expired",
}


def cases(kind):
    return pytest.mark.parametrize("case", TABLE[kind], ids=lambda case: str(list(case.values())))


@pytest.fixture
def stand_in():
    """Returns what starts a replica, given the function that answers its requests."""
    servers, over = [], threading.Event()

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, body, stay = answer(self.path)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode())
                if stay:
                    over.wait()

            do_GET = do_PUT = do_POST = do_DELETE = handle_any

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    over.set()
    for server in servers:
        server.shutdown()
        server.server_close()


def scripted(index, replies, asked):
    """Gives the replies in order, with an engine whose version is index. Every renewal finds no lease."""

    def answer(path):
        reply = {"status": 404, "code": "lease_not_found"}
        if "/leases/" not in path:
            asked.append(path)
            reply = TABLE["replies"][replies[min(len(asked), len(replies)) - 1]]
        time.sleep(reply.get("after", 0))
        body = "a proxy speaks"
        if "code" in reply:
            body = json.dumps({"code": reply["code"], "detail": "scripted"})
        elif reply["status"] == 200:
            body = json.dumps({"engine": ENGINE | {"version": str(index)}, "workers": [], "ttl_seconds": 2})
        return reply["status"], {"Kvregistry-Stale": reply["stale"]} if "stale" in reply else {}, body, False

    return answer


def streaming(events, breaks):
    """Its snapshots have one engine, which has expired. If it breaks, it does not come back."""
    watches = []

    def answer(path):
        watches.append(path)
        if breaks and len(watches) > 1:
            return 502, {}, "", False
        snapshots = ({"engines": [ENGINE | {"version": "0"}], "settled": event == "settled"} for event in events)
        return 200, {}, "".join(f"event: snapshot\ndata: {json.dumps(s)}\n\n" for s in snapshots), not breaks

    return answer


def outcome(call):
    try:
        return call()
    except k.RegistryError as error:
        return error.code


@cases("lookups")
def test_lookup(stand_in, case):
    client = k.Client([stand_in(scripted(i, replies, [])) for i, replies in enumerate(case["replicas"])])
    assert outcome(lambda: client.lookup("p", wait=case.get("wait", 0)).engine.version) == case["answer"]


@cases("watches")
def test_watch(stand_in, case):
    client = k.Client([stand_in(scripted(0, [case["reply"]], [])), stand_in(streaming(["settled"], False))])
    assert (outcome(lambda: next(iter(client.watch())).kind) == "snapshot") == case["fails_over"]


@cases("registrations")
def test_registration(stand_in, case):
    asked = []
    client = k.Client(stand_in(scripted(0, ["ok", case["reply"], "ok"], asked)))
    with k.Registration(client, "p", spec(), [worker()], ttl=2) as registration:
        eventually(lambda: registration.ended or len(asked) > 2)
        assert registration.ended == case["ends"]


@cases("tables")
def test_table(stand_in, case):
    with k.Table(k.Client(stand_in(streaming(case["events"], case["breaks"])))) as table:
        eventually(lambda: table.synced == bool(case["events"]) and (table.error is not None) == case["breaks"])
        for name in {"unknown", "expired"} & case.keys():
            assert outcome(lambda name=name: table.transfer(name, name)) == case[name]
