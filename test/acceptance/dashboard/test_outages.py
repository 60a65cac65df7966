"""An outage never passes for an empty fleet or a death."""

import shutil
import signal

from etcd_server import etcd_server
from playwright.sync_api import expect
from screen import names, row, shows, visit
from stand_ins import Namespace

from registry_process import RegistryProcess, eventually


def test_fleet_outlasts_a_dead_and_then_wiped_registry(page, tmp_path):
    with RegistryProcess(tmp_path / "data") as registry:
        namespace = Namespace(registry.url)
        returns = namespace.boot("returns")
        namespace.boot("vanishes")
        visit(page, namespace)
        expect(names(page)).to_have_count(2)
        registry.kill()
        shows(page, "#banner", "This is the fleet as it was")
        expect(names(page)).to_have_count(2)

        shutil.rmtree(registry.data_dir)
        registry.start(settle="1h")
        shows(page, "#banner", "the registry has just started")
        expect(row(page, "returns")).to_contain_text("unconfirmed")
        expect(page.locator("#fleet .state")).to_have_text(["ready", "ready"])
        namespace.put("returns", returns)
        expect(row(page, "returns")).not_to_contain_text("unconfirmed")

        registry.kill()
        registry.start(settle="2s")
        expect(names(page)).to_have_text(["returns"])
        expect(page.locator("#banner")).to_be_empty()


def test_silent_stream_is_given_up_and_reopened(page, tmp_path):
    with RegistryProcess(tmp_path) as registry:
        namespace = Namespace(registry.url)
        page.clock.install()
        visit(page, namespace)
        shows(page, "#connection", "Live")
        server = registry._running.process
        server.send_signal(signal.SIGSTOP)
        eventually(lambda: page.clock.fast_forward(12_000) or "silent for 11 s" in page.locator("#banner").inner_text())
        server.send_signal(signal.SIGCONT)
        namespace.boot("p0")
        expect(names(page)).to_have_text(["p0"])
        expect(page.locator("#banner")).to_be_empty()


def test_hidden_tab_gives_its_connection_back(page, tmp_path):
    def hide(hidden):
        page.evaluate("value => Object.defineProperty(document, 'hidden', {value, configurable: true})", hidden)
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    with RegistryProcess(tmp_path) as registry:
        namespace = Namespace(registry.url)
        visit(page, namespace)
        shows(page, "#connection", "Live")
        hide(True)
        eventually(lambda: page.request.get(f"{registry.url}/v1/status").json()["watchers"] == 0)
        namespace.boot("p0")
        hide(False)
        expect(names(page)).to_have_text(["p0"])


def test_banner_says_stale_while_etcd_is_frozen(page, tmp_path):
    with (
        etcd_server(tmp_path / "etcd") as (etcd, address),
        RegistryProcess(tmp_path, "--etcd-endpoints", address) as registry,
    ):
        namespace = Namespace(registry.url)
        visit(page, namespace, "engine=p0")
        shows(page, "#connection", "Live")
        namespace.boot("p0")
        expect(names(page)).to_have_text(["p0"])
        etcd.process.send_signal(signal.SIGSTOP)
        shows(page, "#banner", "StaleThis replica has not reached etcd for")
        expect(row(page, "p0")).to_contain_text("ready")
        shows(page, "#panel .facts tbody", "unknown")
        etcd.process.send_signal(signal.SIGCONT)
        expect(page.locator("#banner")).to_be_empty()


def test_events_have_a_hang_the_registrys_outage_and_what_was_dropped(page, tmp_path):
    with RegistryProcess(tmp_path, "--max-events", "4") as registry:
        registry._running.line_matching("joined the roster")
        namespace = Namespace(registry.url)
        for _ in range(5):
            boot = namespace.boot("p0")
        namespace.put("p0", boot | {"ready": False, "unready_reason": "it hangs"})
        registry.stop()
        registry.start()
        visit(page, namespace)
        expect(page.locator(".timeline li")).to_contain_text(
            ["The registry was out for", "p0 turned unready: it hangs"]
        )
        shows(page, ".gap", "Events of p0 from")
