"""llm-d's endpoint picker, its sidecars and Envoy, started by the manual's own commands, and what they must do."""

import contextlib
import json
import os
import re
import shlex
import time
from pathlib import Path

from fleet import Fleet, Program, send
from serving import START_TIMEOUT

from ports import free_port
from registry_process import ROOT, binary

PROGRAMS = {
    "kvregistry": binary(),
    "epp": Path(os.environ["KVREGISTRY_TEST_LLM_D"]) / "epp",
    "pd-sidecar": Path(os.environ["KVREGISTRY_TEST_LLM_D"]) / "pd-sidecar",
    "python": ROOT / "test" / "engines" / ".venv" / "bin" / "python",
    "envoy": ROOT / "test" / "engines" / ".venv" / "bin" / "envoy",
}


def from_the_manual(start, replacements, page="routers.md"):
    """Returns the one command of a page that starts so."""
    (line,) = re.findall(rf"^{start} .*?(?= *&?$)", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    for old, new in replacements.items():
        assert old in line
        line = line.replace(old, str(new))
    program, *arguments = shlex.split(line)
    return [PROGRAMS[program], *arguments]


class LlmD(Fleet):
    """Its engines are named by their role's initial and their revision, such as pA."""

    router = "http://127.0.0.1:8080"

    def start(self, *feed_flags):
        self.start_registry()
        self.file, self.engines, self.feed = self.directory / "endpoints.yaml", {}, None
        for config in (ROOT / "deploy" / "llm-d").iterdir():
            (self.directory / config.name).write_text(config.read_text().replace("/etc/llm-d", str(self.directory)))
        self.restart_feed(*feed_flags)
        self.feed.eventually(self.file.exists)
        self.picker, self.envoy = self._run("epp"), self._run("envoy")
        return self

    def _run(self, start, *flags):
        command = from_the_manual(start, {"/etc/llm-d": self.directory})
        return self.own(Program(self.directory / f"{start}{''.join(flags)}.log", [*command, *flags], self.env))

    def restart_feed(self, *flags):
        if self.feed:
            self.feed.kill()
        self.feed = self._run("kvregistry feed llm-d", *flags)

    def sidecar_for(self, engine_port):
        """Returns the label by which a decoder names its sidecar."""
        port = free_port()
        command = from_the_manual("pd-sidecar", {"port 8000": f"port {port}", "port 8200": f"port {engine_port}"})
        self.own(Program(self.directory / f"sidecar-{port}.log", command, {}))
        return f"llm-d-sidecar-port={port}"

    def pools(self):
        """Returns each engine in the feed's file, with its pool's label if it has one."""
        entries = json.loads(self.file.read_text())["endpoints"]
        names = {engine.summary().name: name for name, engine in self.engines.items()}
        return {
            names.get(entry["labels"]["kvregistry_boots"].partition("/")[0]): entry["labels"].get("kvregistry_pool")
            for entry in entries
        }

    def await_fed(self, names):
        self.feed.eventually(lambda: set(self.pools()) == set(names.split()))

    def await_verified(self, name):
        """Waits until the feed's own requests for a new boot are over, as engines count them with the test's."""
        subject = f'"engine":"{self.engines[name].summary().name}"'
        ends = ("a real request has worked", "goes unverified")
        self.feed.eventually(
            lambda: any(subject in line and end in line for line in self.feed.log().splitlines() for end in ends)
        )
        time.sleep(3)  # One that is called off may run on for two seconds.

    def ask(self, body, headers=None):
        """Returns the text of the answer, and raises OSError for a refusal."""
        with send(f"{self.router}/v1/completions", body, headers) as reply:
            return json.load(reply)["choices"][0]["text"]


class Scenarios:
    """They share one fleet, in order. A subclass says what its engines are, and gives the fixture `fleet`."""

    requests: int
    body: dict
    answer: str

    def start(self, fleet, name):
        """Starts an engine under an agent."""
        raise NotImplementedError

    def served(self, engine):
        """Returns how many requests a boot has served."""
        raise NotImplementedError

    def add(self, fleet, names):
        fleet.engines |= {name: self.start(fleet, name) for name in names.split()}
        for engine in fleet.engines.values():
            engine.await_state("ready", timeout=START_TIMEOUT)

    def shares(self, fleet, requests=None, headers=None):
        """Sends requests, all of which must be answered rightly, and returns how many each engine got."""
        requests = requests or self.requests
        before = {name: self.served(engine) for name, engine in fleet.engines.items()}
        for _ in range(requests):
            assert self.answer in fleet.ask(self.body, headers)

        def counted():
            got = {name: self.served(engine) - before[name] for name, engine in fleet.engines.items()}
            return sum(got.values()) >= 2 * requests and {name: count for name, count in got.items() if count}

        return fleet.picker.eventually(counted)

    def await_serving(self, fleet, revision, headers=None):
        """Waits until the picker has read the file, and then requires that one revision serves every request."""

        def picked():
            with contextlib.suppress(OSError):
                return set(self.shares(fleet, 1, headers)) == {f"p{revision}", f"d{revision}"}

        fleet.envoy.eventually(picked)
        assert self.shares(fleet, headers=headers) == {f"p{revision}": self.requests, f"d{revision}": self.requests}

    def test_the_manuals_recipe_serves(self, fleet):
        self.add(fleet, "pA dA")
        self.await_serving(fleet, "A")

    def test_hold_keeps_a_second_pool_out(self, fleet):
        self.add(fleet, "pB dB")
        for name in ("pB", "dB"):
            fleet.await_verified(name)
            fleet.await_held_back(fleet.engines[name])
        assert self.shares(fleet) == {"pA": self.requests, "dA": self.requests}

    def test_a_drain_takes_effect_while_another_process_holds_the_file_open(self, fleet):
        with contextlib.ExitStack() as readers:
            for leaving, next_revision in ("AB", "BA", "AB", "BA"):
                readers.enter_context(fleet.file.open())
                name = fleet.engines[f"d{leaving}"].summary().name
                fleet.client.drain(name)
                self.await_serving(fleet, next_revision)
                fleet.client.undrain(name)

    def test_label_serves_both_pools_and_never_mixes_them(self, fleet):
        fleet.restart_feed("--pairing", "label")
        fleet.await_fed("pA dA pB dB")
        for revision in "BA":
            self.await_serving(fleet, revision, {"x-llm-d-disagg-revision": fleet.pools()[f"p{revision}"]})
        got = self.shares(fleet, 2 * self.requests)
        assert [got.get(f"p{revision}") for revision in "AB"] == [got.get(f"d{revision}") for revision in "AB"]

    def test_a_prefill_serves_again_after_kill_9_and_a_restart(self, fleet):
        dead, pool = fleet.engines.pop("pA"), fleet.pools()["dA"]
        dead.crash()
        assert dead.await_end()["reason"] == "crashed"
        fleet.await_fed("pB dB")
        self.await_serving(fleet, "B")
        fleet.engines["pA"] = dead.again()
        fleet.engines["pA"].await_state("ready", timeout=START_TIMEOUT)
        fleet.await_verified("pA")
        self.await_serving(fleet, "A", {"x-llm-d-disagg-revision": pool})

    def test_an_outage_of_the_registry_fails_no_request(self, fleet):
        fed, end = fleet.file.read_text(), time.monotonic() + 15  # Longer than the leases' TTL.
        fleet.registry.stop()
        try:
            while time.monotonic() < end:
                self.shares(fleet, 1)
        finally:
            fleet.registry.start(settle="10s")
        while not fleet.client.engines().settled:
            self.shares(fleet, 1)
        assert fleet.file.read_text() == fed
