"""Real vLLM servers as processes, and the requests that the tests send them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import shared_cores
from model import MODEL

from installation import SWITCH, installed
from ports import free_port
from registry_process import clean_environment, eventually

START_TIMEOUT = 900
REQUEST_TIMEOUT = 120

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def question(word: str) -> dict:
    """A greedy request of two blocks, whose answer is in the first."""
    prompt = f"The secret word is {word}. " + "The river runs past the old mill. " * 25 + "The secret word is"
    return {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 12}


def get(url: str) -> str:
    with _http.open(url, timeout=REQUEST_TIMEOUT) as reply:
        return reply.read().decode()


def post(url: str, body: dict, headers=None) -> tuple[int, dict]:
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
    )
    try:
        with _http.open(request, timeout=REQUEST_TIMEOUT) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def complete(url: str, body: dict) -> str:
    status, reply = post(url, body)
    assert status == 200, reply
    return reply["choices"][0]["text"]


def first_leg(url: str, body: dict, headers=None) -> dict:
    """Sends a request's first leg, and returns the kv_transfer_params for its second."""
    status, reply = post(url, body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}, headers)
    assert status == 200, reply
    return reply["kv_transfer_params"]


class Server:
    """One vLLM server in a process group of its own. A later start() has the same ports."""

    def __init__(self, logs, name, kv_role=None, *, env=None, flags=(), stock=False, model=MODEL):
        self.name, self.flags, self.model = name, flags, model
        self.port, self.side_channel = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = logs / f"{name}.log"
        self.env = (env or {}) | {"KVREGISTRY_NAME": name, "KVREGISTRY_ENDPOINT": self.url}
        self.env["KVREGISTRY_PLUGINS"] = "off" if stock else SWITCH
        # A configured engine id is the hard case, since stock vLLM keeps it across restarts.
        self.transfer = kv_role and {
            "kv_connector": "NixlConnector",
            "kv_role": kv_role,
            "kv_buffer_device": "cpu",
            "engine_id": name,
        }
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        # `vllm serve` itself fails in the CPU build, whose distribution has another name.
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
        command += [
            "--model",
            self.model,
            "--served-model-name",
            self.model,
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
        ]
        # float32 keeps near ties from falling differently when a prompt is split between two engines.
        command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", "512", "--max-num-seqs", "4"]
        command += ["--kv-cache-memory-bytes", "128M", "--no-enable-prefix-caching", *self.flags]
        if self.transfer:
            command += ["--kv-transfer-config", json.dumps(self.transfer)]
        shared_cores.install(self.log_path.parent)
        path = installed(self.log_path.parent)
        env = {"PYTHONPATH": path, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.side_channel)}
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                command, env=clean_environment() | env | self.env, stdout=log, stderr=log, start_new_session=True
            )
        return self

    def wait(self):
        def healthy():
            assert self.process.poll() is None, self.log()[-6000:]
            with contextlib.suppress(OSError):
                return get(f"{self.url}/health") == ""
            time.sleep(0.5)
            return False

        eventually(healthy, START_TIMEOUT)
        return self

    def kill(self):
        """kill -9 of the API server, the engine cores and the workers."""
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def metric(self, name: str, label: str = "") -> float:
        samples = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", get(f"{self.url}/metrics"), re.MULTILINE)
        assert samples, f"no metric {name} with {label!r}"
        return sum(map(float, samples))
