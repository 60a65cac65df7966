"""An operator's tasks, on a desktop and on a phone. Where replicas could differ, the fleet writes to another one."""

import datetime
import re
import shlex
import shutil
import socket

import pytest
from playwright.sync_api import expect
from screen import DEVICES, enter_token, listed, names, press, row, shows, touch, visit
from stand_ins import Namespace, make_token, registration

from registry_process import Process, RegistryProcess, binary, eventually

BF16, FP8 = {"dtype": "bfloat16"}, {"dtype": "fp8"}


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param] | {"timezone_id": "Asia/Kolkata"}


def test_search_resolves_what_a_log_line_has(page, two_sides):
    shown, fleet = two_sides
    fleet.boot("a-near", host="192.0.2.20")
    old = fleet.boot("p0", host="192.0.2.2")
    boot = fleet.boot(
        "p0", host="192.0.2.2", endpoint="http://p0.example:8000", bootstrap={"host": "::2", "port": 8998}
    )
    port = boot["workers"][0]["ports"]["side_channel"]
    visit(page, shown)
    search = page.get_by_label("Search")
    for text, title in [
        (f"192.0.2.2:{port}", "Found by address"),
        (old["boot_id"], "earlier boot"),
        (f"tcp://192.0.2.2:{port}", "Found by address"),
        (old["workers"][0]["engine_id"], "earlier boot"),
        ("[::2]:8998", "Found by address"),
        ("http://p0.example:8000/v1/completions", "Found by address"),
    ]:
        search.fill(text)
        shows(page, ".group h2", title)
        expect(names(page)).to_have_text(["p0"])
    search.fill("192.0.2.2")
    search.press("Enter")
    expect(page.locator("#panel h2")).to_have_text("p0")
    expect(names(page)).to_have_text(["p0", "a-near"])


def test_the_empty_pages_advice_adds_an_engine_to_this_registry(page, namespace, tmp_path):
    stand_in = tmp_path / "vllm"
    stand_in.write_text("#!/bin/sh\nexec sleep 60\n")
    stand_in.chmod(0o755)
    visit(page, namespace)
    *agent, _vllm, _serve, _rest = shlex.split(page.locator(".command").inner_text())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
        engine = [stand_in, "serve", "m", "--host", "127.0.0.1", "--port", closed.getsockname()[1]]
        with Process([binary(), *agent[1:], *engine, "--kv-transfer-config", config], output="stderr"):
            shows(page, "#fleet tbody", "starting")


def test_names_and_hosts_that_differ_at_their_ends_are_whole(page, namespace):
    pods = [f"llama-3-1-70b-instruct-decode-6d5f7c9b8-{end}" for end in ("7hq4m", "x2k9p")]
    for pod in pods:
        namespace.boot(pod, "decode", host=f"{pod}.serving.svc.cluster.local")
    visit(page, namespace)
    expect(names(page)).to_have_text(pods)
    cut = "(parts) => parts.filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.textContent)"
    assert page.locator("#fleet tbody :is(a, th, td), #fleet tbody tr").evaluate_all(cut) == []
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_restarts_are_counted_whatever_the_fleet_and_the_browsers_clock(page, two_sides):
    shown, fleet = two_sides
    for name, boots in [("often", 46), ("twice", 3), *[(f"new-{i}", 1) for i in range(31)]]:
        for _ in range(boots):
            fleet.boot(name)
    page.clock.install(time=datetime.datetime.now() + datetime.timedelta(hours=2))
    visit(page, shown)
    expect(listed(page, "Restarts")).to_have_text(
        [re.compile(r"twice 2 times.*, \d+s ago"), re.compile("often 45 times")]
    )


def test_the_newest_trouble_is_first_and_the_rest_opens(page, two_sides):
    shown, fleet = two_sides
    fleet.boot("d", "decode")
    last = fleet.boot("the-last")
    for i in range(10):
        fleet.release(fleet.boot(f"p{i}"), "crashed")
    visit(page, shown)
    expect(listed(page, "Findings").first).to_contain_text("p9 crashed")
    fleet.release(last, "crashed")
    expect(listed(page, "Findings").first).to_contain_text("cannot serve: it has no ready prefill")
    expect(listed(page, "Findings").nth(1)).to_contain_text(re.compile(r"the-last crashed.*\d:\d\d:\d\d GMT\+5:30"))
    for label in ["and 4 more", "and 9 more"]:
        press(page, label)
    expect(listed(page, "Findings")).to_have_count(12)
    expect(listed(page, "Findings").first.get_by_role("link")).to_have_count(12)
    expect(page.locator("#panel")).not_to_contain_text(re.compile(r"and \d+ more"))


def test_other_namespaces_are_pointed_to_and_never_switched_to(page, tmp_path):
    with RegistryProcess(tmp_path / "data") as registry:
        ours, theirs = Namespace(registry.url), Namespace(registry.url, "team")
        ours.boot("either", "both")
        lonely = theirs.boot("lonely", host="node-7")
        page.clock.install()
        page.goto(registry.url)
        expect(listed(page, "Other namespaces")).to_have_text(["team has 1 finding"])
        page.get_by_label("Search").fill("node-7")
        expect(page.get_by_role("link", name="team/lonely")).to_be_visible()
        page.get_by_label("Search").fill("")

        registry.kill()
        shutil.rmtree(registry.data_dir)
        registry.start()
        Namespace(registry.url, "early").put("lonely", lonely)
        shows(page, "#fleet", "Namespace default has no engines")
        page.clock.fast_forward(10_000)
        expect(page.locator("#namespace option")).to_have_text(["default", "early"])
        expect(page.get_by_label("Namespace", exact=True)).to_have_value("default")


def test_a_router_token_gets_into_its_empty_namespace_and_is_told_who_may_drain(page, tmp_path):
    file = tmp_path / "tokens.yaml"
    admin, router = make_token(file, "ops", "admin"), make_token(file, "viewer", "router", "team")
    with RegistryProcess(tmp_path / "data", "--tokens", file) as registry:
        page.goto(registry.url)
        enter_token(page, router)
        shows(page, "#fleet", "Namespace team has no engines")
        Namespace(registry.url, "team", admin).boot("p0")
        touch(row(page, "p0").locator(".state"))
        press(page, "Drain…")
        press(page, "Drain")
        shows(page, "#confirm", "needs the role admin")


@pytest.mark.parametrize("action", ["Drain", "Evict"])
def test_the_last_prefill_that_pairs_gets_a_warning(page, two_sides, action):
    shown, fleet = two_sides
    fleet.boot("p0", kv=BF16)
    fleet.boot("odd", kv=FP8)
    fleet.boot("d0", "decode", kv=BF16)
    visit(page, shown, "engine=p0")
    press(page, f"{action}…")
    shows(page, "#confirm", "It is the last ready prefill that pairs")


def test_an_eviction_leaves_when_and_how_the_boot_died(page, two_sides):
    shown, fleet = two_sides
    fleet.boot("p0", ttl_seconds=2)
    visit(page, shown, "engine=p0")
    (expiry,) = eventually(lambda: fleet.call("GET", "/events?kind=ended")["events"])
    press(page, "Evict…")
    page.get_by_label("Reason").fill("host is gone")
    press(page, "Evict")
    shows(page, ".boots li", re.compile(r"expired after \ds, and evicted at"))
    expect(page.locator(".boots .quiet time")).to_have_attribute("datetime", expiry["at"])
    expect(page.locator(".timeline li")).to_contain_text(["p0 was evicted: host is gone", "p0 expired"])


@pytest.mark.parametrize("action", ["Drain", "Evict"])
def test_a_crash_under_an_open_dialog_is_told(page, two_sides, action):
    shown, fleet = two_sides
    boot = fleet.boot("p0")
    visit(page, shown, "engine=p0")
    press(page, f"{action}…")
    fleet.release(boot, "crashed")
    shows(page, "#confirm", "This boot has just ended: crashed")
    before = fleet.get("p0")
    press(page, action)
    shows(page, "#confirm", re.compile("Nothing was changed.*crashed"))
    assert fleet.get("p0") == before


def test_a_newer_drain_stays_and_a_late_cancel_is_told(page, two_sides):
    shown, fleet = two_sides
    fleet.boot("p0")
    fleet.call("PUT", "/engines/p0/drain", {"reason": "older"})
    visit(page, shown, "engine=p0")
    press(page, "Undrain…")
    fleet.call("PUT", "/engines/p0/drain", {"reason": "newer"})
    shows(page, "#confirm", "Its drain has just been changed")
    press(page, "Undrain")
    shows(page, "#confirm", re.compile("Nothing was changed.*newer"))
    assert fleet.get("p0")["reason"] == "newer"
    press(page, "Cancel")

    held = []
    page.route("**/drain", lambda route: held.append(route))
    press(page, "Undrain…")
    press(page, "Undrain")
    press(page, "Cancel")
    shows(page, "#confirm", "cannot be taken back")
    held[0].continue_()
    shows(page, "#confirm", "It was done")
    press(page, "Close")
    expect(page.locator("#confirm")).to_be_hidden()
    assert fleet.get("p0")["state"] == "ready"


def test_a_crashed_or_a_drained_engine_can_get_a_sticky_drain(page, two_sides):
    shown, fleet = two_sides
    fleet.release(fleet.boot("crashed"), "crashed")
    fleet.boot("drained")
    fleet.call("PUT", "/engines/drained/drain", {"reason": "bad GPU"})
    for name in ["crashed", "drained"]:
        visit(page, shown, f"engine={name}")
        shows(page, "#panel h2", name)
        press(page, "Sticky drain…")
        press(page, "Sticky drain")
        expect(page.locator("#confirm")).to_be_hidden()
        fleet.boot(name)
        assert fleet.get(name)["state"] == "draining"
    assert fleet.get("drained")["reason"] == "bad GPU"


def test_details_need_no_pointer_and_a_gap_shows(page, namespace):
    def wide(**fields):
        body = registration(dp=64, **fields)
        for worker in body["workers"]:
            worker["host"] = f"node-{worker['rank']['dp']}"
        return namespace.put("p0", body)

    wide()
    first = wide(absent=[50])["workers"][0]
    namespace.boot("d0", "decode")
    visit(page, namespace, "engine=p0")
    shows(page, "#panel", "It had ranks on node-50")
    expect(page.locator(".ranks .rank").first).to_have_class("rank missing")
    line = f"dp=0/tp=0: present on node-0, side_channel {first['ports']['side_channel']}"
    touch(page.locator(".ranks .present").first)
    expect(page.locator(".lines li")).to_have_text([line])
    page.get_by_role("button", name="List the ranks").press("Enter")
    expect(page.locator(".lines li")).to_have_count(64)
    expect(page.locator(".boots li").first).to_contain_text(re.compile(r"\d:\d\d:\d\d GMT\+5:30 to now"))
    visit(page, namespace, "producer=p0&consumer=d0")
    press(page, "List the links")
    expect(page.locator(".lines li")).to_have_text(["tp=0 → tp=0: transfer, layers 0 to 35"])


def test_back_shows_the_pair_and_an_outage_shows_while_scrolled(page, tmp_path):
    with RegistryProcess(tmp_path) as registry:
        namespace = Namespace(registry.url)
        for i in range(28):
            namespace.boot(f"p{i}")
        for name, role in [("wide-p", "prefill"), ("wide-d", "decode")]:
            namespace.boot(name, role, tp=64)
        visit(page, namespace, "producer=wide-p&consumer=wide-d")
        expect(page.locator(".links path")).to_have_count(64)
        touch(page.locator(".specs").get_by_role("link", name="wide-d"))
        expect(page.locator("#panel h2")).to_have_text("wide-d")
        page.go_back()
        expect(page.locator(".links path")).to_have_count(64)
        expect(page.locator(".specs").get_by_role("link", name="wide-d")).to_be_in_viewport()

        page.locator("footer").scroll_into_view_if_needed()
        assert page.evaluate("scrollY") > 200
        registry.kill()
        expect(page.locator(".banner")).to_be_in_viewport(ratio=0.99)


def test_menus_wait_for_enter_esc_leaves_the_search_and_a_reason_may_be_hebrew(page, tmp_path):
    with RegistryProcess(tmp_path) as registry:
        namespace = Namespace(registry.url)
        for name in ["d0", "d1", "d2"]:
            namespace.boot(name, "decode")
        for name in ["default", "x", "y"]:
            Namespace(registry.url, name).boot("p0")
        visit(page, namespace, "engine=p0")

        def choose_second(menu, options):
            expect(menu.locator("option")).to_have_count(options)
            before = page.url
            for _ in range(2):
                menu.press("ArrowDown")
            assert page.url == before
            menu.press("Enter")

        choose_second(page.get_by_label("Pair with a decode"), 4)
        expect(page.locator("#panel h2")).to_have_text("p0 → d1")
        choose_second(page.get_by_label("Namespace", exact=True), 3)
        expect(page).to_have_title("y · kvregistry")

        search = page.get_by_label("Search")
        search.fill("nobody")
        search.press("Escape")
        expect(search).not_to_be_focused()
        touch(names(page))
        press(page, "Drain…")
        page.get_by_label("Reason").fill("א" * 300)
        press(page, "Drain")
        shows(page, "#panel .notice bdi", "א" * 300)
