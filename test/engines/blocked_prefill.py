"""A prefill joins that no rule can fault, but whose transfer ports are blocked. An engine's test file runs this."""

import contextlib
import json
import re
import subprocess
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

from fleet import Program, descendants
from model import MODEL
from serving import START_TIMEOUT, get

from registry_process import binary, clean_environment

# A request that hangs has failed. One that works takes about a second here.
_GIVE_UP = 20
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _rule(words):
    subprocess.run(["ip", "rule", *words.split()], check=True)


@contextlib.contextmanager
def blocked(ports):
    """Nothing reaches the ports meanwhile, in the tests' own namespace. Such a rule must precede the local table."""
    _rule("add priority 2 lookup local")
    for port in ports:
        _rule(f"add priority 1 ipproto tcp dport {port} blackhole")
    _rule("delete priority 0")
    try:
        yield
    finally:
        _rule("add priority 0 lookup local")
        _rule("flush priority 1")
        _rule("delete priority 2")


def _transfer_ports(engine):
    """Returns all at which the engine's processes listen, but for its API."""
    sockets = subprocess.run(["ss", "-Hltnp"], check=True, capture_output=True, text=True).stdout
    own = descendants(engine.process.pid)
    found = re.findall(r"^LISTEN.*?:(\d+) .*?pid=(\d+)", sockets, re.MULTILINE)
    return {int(port) for port, pid in found if int(pid) in own} - {engine.port}


def _is_answered(router):
    """Each prompt is new, or a cache-aware router would keep them all on one prefill."""
    body = json.dumps({"model": MODEL, "prompt": f"{uuid.uuid4().hex[:8]} runs past the old", "max_tokens": 2})
    request = urllib.request.Request(f"{router}/v1/completions", body.encode(), {"Content-Type": "application/json"})
    try:
        with _http.open(request, timeout=_GIVE_UP) as reply:
            return bool(json.load(reply).get("choices"))
    except OSError:
        return False


@contextlib.contextmanager
def traffic(fleet, label):
    """Yields the list of whether each request was answered."""
    answered, stop = [], threading.Event()

    def client():
        while not stop.wait(0.5):
            answered.append(_is_answered(fleet.router))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        try:
            yield answered
        finally:
            stop.set()
    running.result()
    print(f"\nmeasured: {label}: {answered.count(False)} of {len(answered)} requests failed")


def run(fleet, *args):
    done = subprocess.run([binary(), *args], env=clean_environment() | fleet.env, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def restart_feed(fleet, *flags):
    fleet.feed.process.terminate()
    fleet.feed.wait()
    log = fleet.directory / f"feed-{uuid.uuid4().hex[:4]}.log"
    fleet.feed = fleet.own(Program(log, [*fleet.feed.process.args[:4], *flags], fleet.env))


def metric(engine, name):
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", get(f"{engine.url}/metrics"), re.MULTILINE)))


def check(fleet, recipe, moved, holds_blocks):
    """moved takes a pair, and returns how much KV it has transferred so far."""
    prefill, decode, new = (
        fleet.engine(label, *recipe.launch(role))
        for label, role in (("prefill", "prefill"), ("decode", "decode"), ("new", "prefill"))
    )
    new.eventually(new.seen, START_TIMEOUT)
    name = new.summary().name
    fleet.client.drain(name)
    for engine, state in ((prefill, "ready"), (decode, "ready"), (new, "draining")):
        engine.await_state(state, timeout=START_TIMEOUT)
    fleet.await_routed(prefill, decode)
    partner = decode.summary().name
    assert fleet.client.plan(name, partner).verdict == "pairs"

    for _ in range(2):
        before = moved(prefill, decode)
        assert run(fleet, "probe", prefill.url, decode.url)[0] == 0
        decode.eventually(lambda before=before: moved(prefill, decode) > before)
        # Far sooner than a prefill gives up on blocks that nobody pulls.
        decode.eventually(lambda: not holds_blocks(prefill) and not holds_blocks(decode), timeout=15)
    assert run(fleet, "probe", "--router", fleet.router)[0] == 0

    def await_more(answered, count=10):
        goal = len(answered) + count
        fleet.feed.eventually(lambda: len(answered) >= goal)

    with contextlib.ExitStack() as fault:
        fault.enter_context(blocked(_transfer_ports(new)))
        restart_feed(fleet, "--verify", "off")
        with traffic(fleet, "with --verify off") as answered:
            fleet.client.undrain(name)
            fleet.feed.eventually(lambda: False in answered)
            fleet.client.drain(name)
        fleet.await_routed(prefill, decode)

        restart_feed(fleet)
        with traffic(fleet, "with --verify on") as answered:
            await_more(answered)
            fleet.client.undrain(name)
            fleet.feed.eventually(
                lambda: "fails real requests" in fleet.feed.log() and "leg" in run(fleet, "doctor")[1]
            )
            code, said = run(fleet, "doctor")
            print(f"\ndoctor: {said}")
            assert code == 1
            assert name in said
            assert "the prefill leg" in said or "the decode leg" in said
            code, said = run(fleet, "probe", name, partner, "--timeout", "10s")
            assert (code, "FAILS" in said) == (1, True), said
            await_more(answered)
            fleet.await_routed(prefill, decode)

            fault.close()
            mended = time.monotonic()
            fleet.await_routed(prefill, decode, new)
            print(f"\nmeasured: from the mend to the router: {time.monotonic() - mended:.0f} s")
            await_more(answered)
        assert False not in answered, fleet.feed.log()
    assert "goes unverified" not in fleet.feed.log()
    assert run(fleet, "probe", "--all")[0] == 0
    fleet.feed.eventually(lambda: run(fleet, "doctor")[0] == 0)
