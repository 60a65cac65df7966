"""Two replicas with TLS, a feed, sglang-router and engines, each on a host of its own, and what they must do."""

import contextlib
import json
import subprocess
import uuid
from dataclasses import dataclass

from fleet import ROUTERS, Program, send
from network import Host, switch
from serving import START_TIMEOUT, get

import kvregistry
from registry_process import ROOT, binary, clean_environment

PORT = 30000


class Site(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def host(self, name, number, fabric=None):
        host = Host(self.directory, name, number, fabric)
        self.callback(lambda: host.alive and host.lose_power())
        return host

    def start(self):
        self.enter_context(switch())
        self._start_registry()
        router = self.host("router", 4)
        self.router = f"http://{router.front}:{PORT}"
        command = [ROUTERS / "python", "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        router.run("router", [*command, "--host", "0.0.0.0", "--port", PORT], {})
        feed = [binary(), "feed", "sglang-router", self.router]
        self.feed = self.host("feed", 5).run("feed", feed, self.env("router"))
        return self

    def _start_registry(self):
        etcd, self.replicas = self.host("etcd", 1), [self.host("registry-a", 2), self.host("registry-b", 3)]
        url = f"http://{etcd.front}:2379"
        flags = ["--data-dir", self.directory / "etcd", "--listen-client-urls", url, "--advertise-client-urls", url]
        etcd.run("etcd", [ROOT / "bin" / "etcd", *flags], {})

        self._ca, cert, key, tokens = (self.directory / f for f in ("ca.crt", "tls.crt", "tls.key", "tokens.yaml"))
        command = [binary(), "cert", "--dir", self.directory, *(replica.front for replica in self.replicas)]
        subprocess.check_output(command, env=clean_environment())
        self._tokens = {}
        for role in ("admin", "worker", "router"):
            command = [binary(), "token", "--file", tokens, "--name", role, "--role", role, "--namespace", "default"]
            self._tokens[role] = subprocess.check_output(command, env=clean_environment(), text=True).strip()

        flags = ["--listen", "0.0.0.0:7600", "--etcd-endpoints", url, "--tokens", tokens]
        for replica in self.replicas:
            serve = replica.run("serve", [binary(), "serve", *flags, "--tls-cert", cert, "--tls-key", key], {})
            serve.eventually(lambda serve=serve: "listening" in serve.log())
        self._servers = ",".join(f"https://{replica.front}:7600" for replica in self.replicas)
        client = kvregistry.Client(self._servers, token=self._tokens["admin"], ca_cert=self._ca, timeout=30)
        self.client = self.enter_context(client)

    def env(self, role):
        settings = {"SERVER": self._servers, "TOKEN": self._tokens[role], "CA_CERT": str(self._ca)}
        return {f"KVREGISTRY_{name}": value for name, value in settings.items()}

    def operate(self, *arguments):
        subprocess.check_output([binary(), *arguments], env=clean_environment() | self.env("admin"))

    def await_routed(self, *engines):
        """Waits until the router has these engines and no others."""

        def routed():
            with contextlib.suppress(OSError):
                workers = json.loads(get(f"{self.router}/workers"))["workers"]
                return {worker["url"]: worker["is_healthy"] for worker in workers}

        self.feed.eventually(lambda: routed() == {engine.url: True for engine in engines})


@dataclass
class Engine:
    """An agent on its host. An engine's name and endpoint follow from the host's front address."""

    site: Site
    host: Host
    agent: Program
    env: dict

    def __post_init__(self):
        self.name, self.url = f"{self.host.front}-{PORT}", f"http://{self.host.front}:{PORT}"

    def await_state(self, state, other_than=None):
        """other_than is the summary of a boot that does not count."""

        def reached():
            with contextlib.suppress(kvregistry.NotFound):
                now = self.site.client.engine(self.name)
                return now.state == state and now.boot_id != (other_than and other_than.boot_id) and now

        return self.site.feed.eventually(reached, START_TIMEOUT)


class Scenarios:
    """They share one site, in order. A subclass says what its engines are, and gives the fixture `site`.

    That has site.prefill, site.spare (another prefill) and site.decoders.
    """

    body: dict
    answer: str
    cordon_flags: tuple = ()

    @staticmethod
    def start(site, host, role, flags=(), nodes=()):
        """Starts an engine under an agent that has the flags. nodes are the hosts of an engine that spans some."""
        raise NotImplementedError

    def on_new_prefill(self, site, prefill):
        """Is called when a boot is ready, and has had no request."""

    def check_serving(self, site, *prefills):
        """Requires that requests are answered rightly, with these prefills and no others in the router."""
        site.await_routed(*prefills, *site.decoders)
        for _ in range(4):
            with send(f"{site.router}/v1/completions", self.body) as reply:
                assert self.answer in json.load(reply)["choices"][0]["text"]

    def check_serving_alone(self, site, prefill):
        site.client.drain(site.spare.name)
        self.check_serving(site, prefill)
        site.client.undrain(site.spare.name)

    def check_cordons(self, site, prefill, host):
        for spelling in (host.name, host.front, host.fabric):
            site.operate("cordon", spelling, *self.cordon_flags)
            self.check_serving(site, site.spare)
            site.operate("uncordon", spelling)
            site.await_routed(prefill, site.spare, *site.decoders)

    def test_routers_get_the_front_network_and_peers_the_fabric(self, site):
        for engine in (site.prefill, site.spare, *site.decoders):
            summary = engine.await_state("ready")
            assert (summary.endpoint, summary.warnings) == (engine.url, ())
            (node,) = summary.nodes
            assert (node.name, node.addresses) == (engine.host.name, (engine.host.front, engine.host.fabric))
        assert site.prefill.await_state("ready").hosts == (site.prefill.host.fabric,)
        self.on_new_prefill(site, site.prefill)
        self.check_serving_alone(site, site.prefill)

    def test_a_cordon_by_each_of_a_nodes_names(self, site):
        self.check_cordons(site, site.prefill, site.prefill.host)

    def test_an_engine_whose_fabric_link_is_down_is_unready(self, site):
        site.prefill.host.set_fabric("down")
        assert f"ib0 of {site.prefill.host.name} is down" in site.prefill.await_state("unready").reason
        self.check_serving(site, site.spare)
        site.prefill.host.set_fabric("up")
        self.check_serving_alone(site, site.prefill)

    def return_from_a_loss_of_power(self, site, number):
        old, before = site.prefill, site.prefill.await_state("ready")
        old.host.lose_power()
        self.check_serving(site, site.spare)
        assert old.await_state("down").reason == "expired"
        site.prefill = self.start(site, site.host(old.host.name, number, "near"), "prefill")
        site.prefill.await_state("ready", other_than=before)
        self.on_new_prefill(site, site.prefill)
        self.check_serving_alone(site, site.prefill)
        return old

    def test_a_host_loses_power_and_returns_with_its_address(self, site):
        old = self.return_from_a_loss_of_power(site, site.prefill.host.number)
        assert [boot.reason for boot in site.client.history(old.name)] == ["", "expired"]

    def test_a_host_loses_power_and_returns_with_another_address(self, site):
        old = self.return_from_a_loss_of_power(site, 19)
        assert site.client.engine(old.name).state == "down"

    def test_a_two_node_engine_that_loses_a_node_leaves_the_router_and_names_it(self, site):
        site.prefill.host.lose_power()
        nodes = [site.host("wide-0", 30, "near"), site.host("wide-1", 31, "near")]
        shared = ["--name", f"{nodes[0].front}-{PORT}", "--boot-id", uuid.uuid4()]
        wide, _ = (self.start(site, host, "prefill", shared, nodes) for host in nodes)
        site.feed.eventually(lambda: len(wide.await_state("ready").nodes) == 2)
        self.check_serving_alone(site, wide)
        self.check_cordons(site, wide, nodes[1])

        nodes[1].lose_power()
        assert "wide-1" in wide.await_state("unready").reason
        self.check_serving(site, site.spare)

    def test_the_loss_of_a_replica_changes_nothing(self, site):
        engines = [site.spare, *site.decoders]
        before = [engine.await_state("ready") for engine in engines]
        site.replicas[0].lose_power()
        # Once a lease that nobody renews has lapsed, any other would have too.
        spec = kvregistry.Spec(role="both", model=kvregistry.Model(name="control"), workerless=True)
        site.client.register("control", spec, boot_id=str(uuid.uuid4()), lease=str(uuid.uuid4()), ttl=15, ready=False)
        while site.client.engine("control").state != "down":
            self.check_serving(site, site.spare)
            assert [site.client.engine(engine.name) for engine in engines] == before
