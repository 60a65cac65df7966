"""The example router, on the real registry. The engines are stand-ins that speak HTTP and record their requests."""

import contextlib
import http.client
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import kvregistry as k
from registry_process import EXAMPLES, Child, eventually
from samples import Boot

REQUEST = {"model": "m", "prompt": "héllo", "max_tokens": 9, "stream": True, "stream_options": {}}


@contextlib.contextmanager
def send(url, body=None):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", parts.path, content)
        yield connection.getresponse()


def ask(url, body=None):
    with send(url, body) as response:
        return response.status, json.load(response)


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.put((self.headers, self.body))
        self.server.behave(self)

    def reply(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def router(proxy, env):
    with Child(EXAMPLES / "router.py", "--listen", "127.0.0.1:0", env=env | {"KVREGISTRY_SERVER": proxy.url}) as child:
        yield child.line().removeprefix("listening on ")


@pytest.fixture
def engine(client, router):
    """Starts and registers a stand-in, and returns its requests."""
    with contextlib.ExitStack() as stack:

        def start(role, connector, behave, name=None, **fields):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StandIn))
            server.requests, server.behave = queue.SimpleQueue(), behave
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            fields |= {"endpoint": f"http://127.0.0.1:{server.server_port}", "bootstrap": k.HostPort("192.0.2.10", 1)}
            boot = Boot(client, name or role, role=role, connector=connector, **fields)
            eventually(lambda: ask(f"{router}/health")[1]["ready"].get(boot.name) == boot.id)
            return server.requests

        yield start


def echo(handler):
    handler.reply(handler.body)


def test_sequential_legs_forward_the_reply_and_stream_without_the_registry(router, engine, proxy):
    first_seen = threading.Event()

    def stream(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()
        handler.wfile.write(b"data: 1\n\n")
        if first_seen.wait(60):
            handler.wfile.write(b"data: [DONE]\n\n")

    prefill = engine("prefill", "nixl", lambda h: h.reply({"kv_transfer_params": {"remote_block_ids": [[3]]}}))
    decode = engine("decode", "nixl", stream)
    proxy.go_away()
    with send(f"{router}/v1/chat/completions", REQUEST | {"kv_transfer_params": {"remote_tp": 9}}) as response:
        assert (response.getheader("Content-Type"), response.readline()) == ("text/event-stream", b"data: 1\n")
        first_seen.set()
        assert response.read() == b"\ndata: [DONE]\n\n"
    (p_headers, p_body), (d_headers, d_body) = prefill.get(), decode.get()
    assert p_headers["X-Request-Id"] == d_headers["X-Request-Id"] == response.getheader("X-Request-Id")
    assert (p_body["max_tokens"], p_body["stream"], "stream_options" in p_body) == (1, False, False)
    params = d_body.pop("kv_transfer_params")
    assert (d_body, params["remote_block_ids"], "remote_tp" in params) == (REQUEST, [[3]], False)


@pytest.mark.parametrize("connector", ["mooncake", "sglang"])
def test_concurrent_legs_are_out_at_the_same_time(router, engine, connector):
    both = threading.Barrier(2)

    def meet(handler):
        both.wait(60)
        echo(handler)

    prefill = engine("prefill", connector, meet)
    engine("decode", connector, meet)
    status, decoded = ask(f"{router}/v1/completions", REQUEST)
    bodies = (prefill.get()[1], decoded)
    ids = {body.get("bootstrap_room") or body["kv_transfer_params"]["transfer_id"] for body in bodies}
    assert (status, len(ids)) == (200, 1)


def test_a_consumer_that_goes_first_calls_back_for_its_producer(router, engine):
    def call_back(handler):
        url = handler.body["kv_transfer_params"]["metaserver"]
        handler.reply([ask(url, {"remote_block_ids": [5]})[0] for _ in range(2)])

    prefill = engine("prefill", "ascend-layerwise", echo)
    engine("decode", "ascend-layerwise", call_back)
    assert ask(f"{router}/v1/completions", REQUEST) == (200, [200, 404])
    assert prefill.get()[1]["kv_transfer_params"]["remote_block_ids"] == [5]


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
def test_a_failed_prefill_is_passed_on_and_frees_the_decode(router, engine, connector):
    engine("prefill", connector, lambda h: h.reply({"error": "too long"}, 400))
    engine("decode", connector, lambda h: h.rfile.read())
    assert ask(f"{router}/v1/completions", REQUEST) == (400, {"error": "too long"})


def test_a_stream_that_breaks_off_does_not_look_whole(router, engine):
    def break_off(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")

    engine("prefill", "nixl", echo)
    engine("decode", "nixl", break_off)
    with send(f"{router}/v1/completions", REQUEST) as response, pytest.raises(http.client.IncompleteRead):
        response.read()


def test_only_a_ready_and_compatible_pair_is_used(client, router, engine):
    url = f"{router}/v1/completions"
    engine("decode", "nixl", echo, extra={"served_model_names": ["alias"]})
    engine("prefill", "mooncake", echo, name="other")
    status, body = ask(url, REQUEST)
    assert (status, "connector" in body["error"]["message"]) == (503, True)
    engine("prefill", "nixl", echo, extra={"served_model_names": ["alias"]})
    assert {ask(url, REQUEST | {"model": name})[0] for name in ["m", "alias"] * 5} == {200}
    assert [model["id"] for model in ask(f"{router}/v1/models")[1]["data"]] == ["alias", "m"]
    assert [ask(url, body)[0] for body in (b"{", b"[]", b"\xff", {"model": ["m"]})] == [400, 400, 400, 503]
    client.drain("prefill")
    eventually(lambda: ask(url, REQUEST)[0] == 503)


def test_no_request_crosses_two_pools(router, engine):
    for pool, revision in [("pinned", "abc1234"), ("unpinned", "")]:
        params = {"kv_transfer_params": {"pool": pool}}
        engine("prefill", "nixl", lambda h, params=params: h.reply(params), f"p-{pool}", revision=revision)
        engine("decode", "nixl", lambda h, pool=pool: h.reply(h.body | {"pool": pool}), f"d-{pool}", revision=revision)
    for _ in range(30):
        status, reply = ask(f"{router}/v1/completions", REQUEST)
        assert (status, reply["kv_transfer_params"]["pool"]) == (200, reply["pool"])
