"""Several hosts with real SGLang and its plug-in. KV moves over a fabric with a round trip of 20 ms."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fleet import timed
from hosts import PORT, Engine, Scenarios, Site
from network import FABRIC, set_uplink
from serving import complete, question
from sglang_recipe import SGLang, ranks

from registry_process import binary

# It fills less than a page, so the handshake is as large a part of it as can be.
BRIEF = question("apple") | {"prompt": "The river runs past the old", "max_tokens": 2}
# The KV of question()'s 200 tokens: 30 layers of 3 heads of 64 floats, as keys and values.
KV_BYTES = 200 * 30 * 3 * 64 * 4 * 2
_rooms = itertools.count(1)


def leg(prefill, host=None):
    host = host or prefill.host.front
    return BRIEF | {"bootstrap_host": host, "bootstrap_port": 8998, "bootstrap_room": next(_rooms)}


def seconds(prefill, decode):
    """Times a request through a pair, as a router would send it."""
    body, start = leg(prefill), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(complete, prefill.url, body)
        complete(decode.url, body)
        first.result()
    return time.perf_counter() - start


class TestSGLang(Scenarios):
    body, answer, cordon_flags = question("tiger"), "tiger", ("--wait",)

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        with Site(tmp_path_factory.mktemp("hosts-sglang")) as site:
            site.start()
            site.sglang = SGLang(site)
            site.prefill = cls.start(site, site.host("gpu-1", 11, "near"), "prefill")
            site.spare = cls.start(site, site.host("gpu-2", 12, "near"), "prefill")
            site.decoders = [
                cls.start(site, site.host("gpu-3", 13, "far"), "decode"),
                cls.start(site, site.host("gpu-4", 14, "far"), "decode", env={"KVREGISTRY_CONNECT_AHEAD": "0"}),
            ]
            yield site

    @staticmethod
    def start(site, host, role, flags=(), nodes=(), env=None):
        more = ["--host", "0.0.0.0", "--port", PORT, "--disaggregation-bootstrap-port", 8998]
        if nodes:
            more += ["--tp-size", len(nodes), "--nnodes", len(nodes), "--node-rank", nodes.index(host)]
            more += ["--dist-init-addr", f"{nodes[0].fabric}:5000"]
        command, own = site.sglang.launch(role)
        own |= {"SGLANG_HOST_IP": host.fabric, "MC_TCP_BIND_ADDRESS": host.fabric, "GLOO_SOCKET_IFNAME": "ib0"}
        # The hosts share /dev/shm, from which the nodes of an engine would conclude that they share loopback too.
        own |= {"SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0"}
        own |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | site.env("worker") | (env or {})
        return Engine(site, host, host.run("agent", [binary(), "agent", *flags, "--", *command, *more], own), own)

    def check_serving(self, site, *prefills):
        def received(interface):
            return sum(decode.host.bytes_received(interface) for decode in site.decoders)

        site.await_routed(*prefills, *site.decoders)
        front, fabric = received("eth0"), received("ib0")
        super().check_serving(site, *prefills)
        assert received("eth0") - front < KV_BYTES < received("ib0") - fabric

    def on_new_prefill(self, site, prefill):
        """Prints each decoder's first request with the new boot, beside the median of its next nine."""
        ahead, on_demand = site.decoders
        prefill.agent.eventually(lambda: ranks(ahead)[0]["port"] in ranks(prefill)[0]["decoders"])
        assert ranks(on_demand)[0]["port"] not in ranks(prefill)[0]["decoders"]
        for _ in range(3):
            # SGLang's own warm-up names this host, which means "transfer nothing" and is never dialled.
            complete(prefill.url, leg(prefill, "2.2.2.2"))
        for label, decode in (("ahead", ahead), ("on demand", on_demand)):
            for _ in range(3):  # Only the pair is new, not the decoder.
                seconds(site.spare, decode)
            first, *warm = (1000 * seconds(prefill, decode) for _ in range(10))
            print(f"\nmeasured: connecting {label}: {first:.0f} ms at first, and then {statistics.median(warm):.0f} ms")

    def test_a_fabric_that_is_cut_behind_the_hosts_links_is_a_finding_until_it_is_mended(self, site):
        def unreachable():
            return [finding for finding in site.client.findings().findings if finding.code == "peer_unreachable"]

        prefill, decode = site.spare, site.decoders[0]
        pair = {engine.await_state("ready").name for engine in (prefill, decode)}
        prefill.agent.eventually(lambda: ranks(decode)[0]["port"] in ranks(prefill)[0]["decoders"])
        seconds(prefill, decode)
        assert unreachable() == []
        set_uplink("down")
        try:
            with timed("from the fabric's cut to the finding"):
                found = site.feed.eventually(lambda: [f for f in unreachable() if pair <= set(f.engines)])
            assert FABRIC in found[0].detail
            assert {site.client.engine(name).state for name in pair} == {"ready"}
        finally:
            set_uplink("up")
        site.feed.eventually(lambda: not unreachable())
        seconds(prefill, decode)
