"""A real registry, router and feed, with real engines under agents that need no flags."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.request
from collections import Counter
from pathlib import Path

from serving import REQUEST_TIMEOUT, START_TIMEOUT, get, question

import kvregistry
from fault_proxy import FaultProxy
from installation import SWITCH
from ports import free_port
from registry_process import ROOT, RegistryProcess, binary, clean_environment, eventually

ROUTERS = ROOT / "test" / "interop" / ".venv" / "bin"
IDLE = "the engine has no work left"

_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# Compiling an engine's modules takes most of a boot, so it is done once even where the environment forbids it.
_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ROOT / "bin" / "pycache")}
# Only the wait for work can save a request, and it lasts as long as a slow machine needs.
_DRAIN = {"KVREGISTRY_DRAIN_DELAY": "100ms", "KVREGISTRY_DRAIN_TIMEOUT": "10m"}
_FORCED = {"KVREGISTRY_PLUGINS": SWITCH} if SWITCH == "force" else {}
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def send(url, body, headers=None):
    headers = {"Content-Type": "application/json"} | (headers or {})
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return _http.open(request, timeout=REQUEST_TIMEOUT)


def descendants(pid):
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parents[int(name)] = int(Path(f"/proc/{name}/stat").read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for parent in found:
        found += [child for child in parents if parents[child] == parent]
    return found[1:]


def _kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def timed(what):
    """Prints a figure for the docs. No test asserts it."""
    start = time.monotonic()
    yield
    print(f"\nmeasured: {what}: {time.monotonic() - start:.2f} s")


class Program:
    """A process that logs to a file, and is killed together with its descendants."""

    def __init__(self, log_path, command, env):
        self.log_path = log_path
        with log_path.open("w") as log:
            env = clean_environment() | _OFFLINE | _BYTECODE | env
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def eventually(self, condition, timeout=REQUEST_TIMEOUT):
        """Waits for a condition, during which the process must live."""

        def check():
            assert self.process.poll() is None, self.log()[-6000:]
            time.sleep(0.05)
            return condition()

        return eventually(check, timeout)

    def wait(self):
        return self.process.wait(START_TIMEOUT)

    def kill(self):
        if self.process.poll() is None:
            _kill_all([self.process.pid, *descendants(self.process.pid)])
            self.process.wait()


class Server(Program):
    """An engine by itself, of which the registry knows nothing."""

    def __init__(self, fleet, label, command, port, env):
        self.fleet, self.label, self.command, self.port, self.env = fleet, label, command, port, env
        self.url = f"http://127.0.0.1:{port}"
        whole = [*command, "--host", "0.0.0.0", "--port", str(port)]
        super().__init__(fleet.directory / f"{label}.log", *self._wrap(whole, _ON_CPU | env))

    def _wrap(self, command, env):
        return command, env

    def again(self):
        """Starts the next boot, with the same command and ports."""
        return self.fleet.own(type(self)(self.fleet, f"{self.label}-again", self.command, self.port, self.env))

    def await_healthy(self):
        def healthy():
            with contextlib.suppress(OSError):
                return get(f"{self.url}/health") == ""
            time.sleep(0.5)
            return False

        self.eventually(healthy, START_TIMEOUT)
        return self


class Engine(Server):
    """An engine's agent. The agent chooses the name, so the engine is known by its port."""

    def __init__(self, fleet, label, command, port, env, agent_flags=()):
        self._earlier_boots, self._agent_flags = {summary.boot_id for summary in fleet.seen}, agent_flags
        super().__init__(fleet, label, command, port, env)

    def _wrap(self, command, env):
        return [binary(), "agent", *self._agent_flags, "--", *command], self.fleet.env | _DRAIN | _FORCED | env

    def seen(self):
        """Returns each summary of this endpoint that a watcher has got, without those of earlier agents' boots."""
        return [s for s in self.fleet.seen if s.endpoint == self.url and s.boot_id not in self._earlier_boots]

    def crash(self):
        """kill -9 of the engine's processes, which its agent outlives."""
        _kill_all(descendants(self.process.pid))

    def summary(self):
        return self.fleet.client.engine(eventually(self.seen)[0].name)

    def await_state(self, state, reason=None, timeout=REQUEST_TIMEOUT):
        def reached():
            last = self.seen()[-1:]
            return last and last[0].state == state and reason in (None, last[0].reason) and last[0]

        return self.eventually(reached, timeout)

    def await_end(self):
        """Returns the boot's entry in the history, as it is when the agent has just exited."""
        self.wait()
        url = f"{self.fleet.registry.url}/v1/namespaces/default/engines/{self.summary().name}/history"
        return json.loads(get(url))["boots"][0]

    def child_named(self, title):
        (pid,) = (p for p in descendants(self.process.pid) if title in Path(f"/proc/{p}/cmdline").read_text())
        return pid


class CountedEngine(Engine):
    """All its processes reach the registry through a proxy that counts their requests."""

    def __init__(self, fleet, label, command, env, agent_flags):
        self._proxy = fleet.enter_context(FaultProxy(fleet.registry.url))
        super().__init__(fleet, label, command, free_port(), env | {"KVREGISTRY_SERVER": self._proxy.url}, agent_flags)

    def leases_and_watches(self):
        """Returns how many it has ever had, once some lease has been renewed three times."""

        def renewals():
            return Counter(request for request in list(self._proxy.requests) if request.endswith("/renew"))

        self.eventually(lambda: max(renewals().values(), default=0) >= 3)
        return len(renewals()), self._proxy.count("/watch")


class Fleet(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.seen = []

    def start_registry(self):
        self.registry = self.enter_context(RegistryProcess(self.directory / "registry", port=free_port()))
        self.env = {"KVREGISTRY_SERVER": self.registry.url}
        self.client = self.enter_context(kvregistry.Client(self.registry.url, timeout=30))
        table = kvregistry.Table(self.client, on_change=lambda change: self.seen.append(change.engine))
        self.enter_context(table).wait(timeout=60)

    def start(self, kind, router, *, defaults=False):
        """Starts the registry, a router of the feed's kind, and the feed."""
        self.start_registry()
        port = free_port()
        self.router = f"http://127.0.0.1:{port}"
        flags = ["--host", "127.0.0.1", "--port", str(port), "--prometheus-port", str(free_port())]
        # These would hide a request that failed.
        flags += [] if defaults else ["--disable-retries", "--disable-circuit-breaker"]
        self.own(Program(self.directory / "router.log", [ROUTERS / router[0], *router[1:], *flags], {}))
        self.feed = self.own(Program(self.directory / "feed.log", [binary(), "feed", kind, self.router], self.env))

    def engine(self, label, command, env, port=None):
        return self.own(Engine(self, label, command, port or free_port(), env))

    def server(self, label, command, env):
        return self.own(Server(self, label, command, free_port(), env))

    def own(self, program):
        self.callback(program.kill)
        return program

    def await_routed(self, *engines):
        """Waits until the router would pick these engines and no others."""

        def routed():
            with contextlib.suppress(OSError):
                workers = json.loads(get(f"{self.router}/workers"))["workers"]
                return sorted(w["url"] for w in workers if w.get("is_healthy", True))

        self.feed.eventually(lambda: routed() == sorted(engine.url for engine in engines))

    def await_held_back(self, engine):
        name = engine.summary().name
        self.feed.eventually(lambda: any("held back" in line and name in line for line in self.feed.log().splitlines()))

    def check_a_stream_outlasts_sigterm(self, decode):
        """Sends SIGTERM to a decode engine's agent at the first of 300 tokens that come through the router."""
        body = question("apple") | {"max_tokens": 300, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with send(f"{self.router}/v1/completions", body) as stream:
            chunks = (json.loads(line.removeprefix(b"data:")) for line in stream if line.startswith(b"data: {"))
            next(chunks)
            decode.process.terminate()
            with timed("from SIGTERM to the stream's end"):
                decode.await_state("draining")
                rest = [next(chunks) for _ in range(100)]
                assert IDLE not in decode.log()
                rest += chunks
        assert rest[-1]["usage"]["completion_tokens"] == 300
        with timed("from the stream's end to the agent's exit"):
            assert decode.await_end()["reason"] == "stopped"
        assert IDLE in decode.log()
