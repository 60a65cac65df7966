"""The manual's recipe for vllm-ascend: a feed and the real vllm-router, before the real connector's two sides."""

import contextlib
import json
import threading
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from engines import finish

from ports import free_port
from registry_process import ROOT, WAIT_TIMEOUT, Process, binary, eventually

pytestmark = pytest.mark.parametrize("connector", ["ascend"])
QUESTION = {"model": "tiny", "prompt": "hello", "max_tokens": 8}


class ApiServer(ThreadingHTTPServer):
    """A stand-in for vLLM's. A decoder's answer says whether the bytes that it loaded are the prefill's."""

    def __init__(self, engine, prefill):
        super().__init__(("127.0.0.1", free_port()), Handler)
        self.engine, self.prefill, self.bodies = engine.started(), prefill, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def complete(self, body):
        self.bodies.append(body)
        request = uuid.uuid4().hex
        (params,) = self.engine.ask("take_leg", request, body)
        text = "" if self.engine is self.prefill else finish(self.prefill, self.engine, request, 0).outcome
        return {"choices": [{"text": text}], "kv_transfer_params": params}

    def server_close(self):
        self.shutdown()
        super().server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply({"data": [{"id": QUESTION["model"]}]})

    def do_POST(self):
        self._reply(self.server.complete(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def _reply(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


def call(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=WAIT_TIMEOUT) as reply:
        return json.load(reply)


def routed(router):
    with contextlib.suppress(OSError):
        return {worker["url"] for worker in call(f"{router}/workers")["workers"]}


def answers(router):
    return [call(f"{router}/v1/completions", QUESTION)["choices"][0]["text"] for _ in range(20)]


def test_vllm_routers_legs_move_the_kv_and_a_dead_decoder_gets_none(fleet, env):
    engines = [fleet.start(role, plugin=False) for role in ("prefill", "decode", "decode")]
    port = free_port()
    router = f"http://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        prefill, living, dying = servers = [stack.enter_context(ApiServer(engine, engines[0])) for engine in engines]
        commands = [
            [ROOT / "test/interop/.venv/bin/vllm-router", "--enable-igw", "--port", port, "--policy", "round_robin"],
            [binary(), "feed", "vllm-router", router],
        ]
        for server in servers:
            spec = ["--role", server.engine.shape.role, "--connector", "ascend", "--model", QUESTION["model"]]
            commands.append([binary(), "agent", "--endpoint", server.url, "--workerless", *spec])
        for command in commands:
            stack.enter_context(Process(command, env))

        eventually(lambda: routed(router) == {server.url for server in servers})
        assert answers(router) == ["right"] * 20
        assert (len(living.bodies), len(dying.bodies)) == (10, 10)

        dying.server_close()
        dying.engine.kill()
        eventually(lambda: routed(router) == {prefill.url, living.url})
        assert answers(router) == ["right"] * 20

        # The control: the connector hands over nothing unless the leg forces the prefill to end on its length.
        leg = prefill.bodies[0]
        assert prefill.complete(leg)["kv_transfer_params"]["remote_block_ids"]
        assert prefill.complete(leg | {"min_tokens": 0})["kv_transfer_params"] is None
