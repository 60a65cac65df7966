"""What the page says and offers is true of this namespace, now. On a desktop and on a phone."""

import re
import shlex
import subprocess

import pytest
from playwright.sync_api import expect
from screen import DEVICES, enter_token, listed, names, press, row, shows, touch, visit
from stand_ins import Namespace, make_token, registration

from registry_process import RegistryProcess, binary, clean_environment, eventually


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]


def refuse(route):
    route.fulfill(status=503, json={"code": "unavailable", "detail": "the replica is busy"})


def test_the_uncordon_button_lifts_this_namespaces_cordon_and_no_other(page, namespace):
    default = Namespace(namespace.url)
    namespace.boot("p0", host="node-7")
    for where in (default, namespace):
        where.call("PUT", "/cordons/node-7", {})
    for fragment in ("engine=p0", ""):
        namespace.call("PUT", "/cordons/node-7", {})
        visit(page, namespace, fragment)
        expect(row(page, "p0")).to_contain_text("draining")
        press(page, "Uncordon…")
        shows(page, "#confirm", f"in namespace {namespace.name}")
        press(page, "Uncordon")
        expect(row(page, "p0")).to_contain_text("ready")
    assert [cordon["host"] for cordon in default.call("GET", "/cordons")["cordons"]] == ["node-7"]
    default.call("DELETE", "/cordons/node-7")


def test_every_command_in_the_advice_works_as_shown(page, namespace):
    for _ in range(3):
        namespace.release(namespace.boot("looping", model="lonely"), "crashed")
    namespace.boot("p0", kv={"dtype": "fp8"})
    namespace.boot("d0", "decode", kv={"dtype": "bfloat16"})
    visit(page, namespace)
    commands = page.locator("code", has_text="kvregistry ").filter(visible=True)
    expect(commands).to_have_count(3)
    printed = {}
    for text in commands.all_inner_texts():
        _, *args = shlex.split(text)
        printed[args[0]] = subprocess.run([binary(), *args], env=clean_environment(), capture_output=True, text=True)
    assert "looping" in printed["events"].stdout
    assert "crashed" in printed["describe"].stdout
    assert "d0" in printed["pools"].stdout


def test_a_rollout_keeps_its_direction_and_its_total(page, namespace):
    def start(i, revision, **fields):
        namespace.boot(f"e{i}", ("prefill", "decode")[i % 2], revision=revision, **fields)

    for i in range(8):
        start(i, "A")
    visit(page, namespace)
    start(0, "B", provisional=True, workers=[])
    shows(page, ".rollout", "1 of 8 engines run B, and 0 of those are ready")
    for i in range(7):
        start(i, "B")
    start(7, "A")
    page.reload()
    shows(page, ".rollout", "7 of 8 engines run B, and 7 of those are ready")
    start(7, "B", provisional=True, workers=[])
    shows(page, ".rollout", "8 of 8 engines run B, and 7 of those are ready")
    start(7, "B")
    expect(page.locator(".rollout")).to_have_count(0)


def test_conflicts_are_listed_once_and_go_when_they_end(page, namespace):
    namespace.boot("d0", "decode")
    first = namespace.boot("p0")
    visit(page, namespace)
    second = namespace.boot("p1", workers=first["workers"])
    told = [f["detail"] for f in namespace.call("GET", "/findings")["findings"] if f["severity"] != "info"]
    assert len(told) == 2
    for i in range(5):  # Each is drawn anew.
        namespace.boot(f"more-{i}", "decode")
        expect(row(page, f"more-{i}")).to_be_attached()
        expect(listed(page, "Findings")).to_have_count(2)
    expect(listed(page, "Findings")).to_contain_text(told)
    namespace.release(second)
    expect(listed(page, "Findings")).to_have_count(0)


def test_children_that_share_a_key_are_neither_lost_nor_left_behind(page, namespace):
    visit(page, namespace)
    draw = """async (counts) => {
        const { h, render } = await import("./dashboard/dom.js");
        const list = document.createElement("ul");
        return counts.map((n) => {
            render(list, Array.from({ length: n }, (_, i) => h("li", { key: "same" }, i)));
            return list.textContent;
        });
    }"""
    assert page.evaluate(draw, [2, 2, 3, 1, 0]) == ["01", "01", "012", "0", ""]


def test_a_link_never_opens_a_namesake_in_the_namespace_of_another_token(page, tmp_path):
    file = tmp_path / "tokens.yaml"
    everywhere, team = make_token(file, "ops", "admin"), make_token(file, "team", "admin", "team-a")
    with RegistryProcess(tmp_path / "data", "--tokens", file) as registry:
        for name in ("default", "team-a"):
            Namespace(registry.url, name, everywhere).boot("p0")
        page.goto(registry.url)
        enter_token(page, everywhere)
        touch(names(page))
        expect(page.locator("#panel h2")).to_have_text("p0")
        made = page.url
        press(page, "Token")
        enter_token(page, team)
        for link in (made, f"{registry.url}/#engine=p0", f"{registry.url}/#producer=p0&consumer=p0"):
            page.goto("about:blank")
            page.goto(link)
            expect(page.locator("#namespace option")).to_have_text(["default", "team-a"])
            shows(page, "#connection", "No access")
            shows(page, "#panel", "no access to namespace default")
            expect(page.locator("#panel button")).to_have_count(0)


@pytest.mark.parametrize("fault", [refuse, lambda route: None], ids=["refused", "slow"])
def test_a_drain_says_that_it_cannot_tell_yet_whether_it_is_the_last(page, namespace, fault):
    namespace.boot("p0")
    page.route("**/pools?without=*", fault)
    visit(page, namespace, "engine=p0")
    press(page, "Drain…")
    shows(page, "#connection", "Partly live")
    shows(page, "#confirm", "No answer yet on whether qwen3-8b@b968826 can serve without it")


def test_old_answers_are_marked_and_none_passes_for_nothing(page, namespace):
    namespace.boot("either", "both", host="node-7")
    visit(page, namespace)
    shows(page, "#panel", "Nothing stops or endangers serving")
    shows(page, ".timeline", "either started")
    failing = re.compile(r"/(findings|events|resolve|pools|cordons)\b(?!\.js)")
    page.route(failing, refuse)
    namespace.boot("another", "both")
    for title in ("Needs attention", "Pools", "Cordons", "Events"):
        section = page.locator("#panel section", has=page.get_by_role("heading", name=title))
        expect(section).to_contain_text(re.compile(r"No answer yet: the replica is busy\. This is from \d+s ago"))
    expect(page.locator("body")).not_to_contain_text("Nothing stops")
    shows(page, "#connection", "Partly live")
    page.get_by_label("Search").fill("tcp://node-7")
    shows(page, "#fleet", "No answer yet: the replica is busy")
    expect(page.locator("#fleet")).not_to_contain_text("No engine matches")
    page.unroute(failing)
    expect(names(page)).to_have_text(["either"])
    expect(page.locator("#connection")).to_have_text("Live")


def test_pools_say_what_differs_and_a_pool_or_a_cordon_lists_exactly_its_engines(page, namespace):
    for version, host in [("1.1", "10.0.0.1"), ("1.10", "10.0.0.10")]:
        for role in ("prefill", "decode"):
            namespace.boot(f"{role}-{version}", role, connector="nixl", host=host, kv={"engine_version": version})
    namespace.boot("other", "both", revision="b968826-2", host="10.0.0.100")
    visit(page, namespace)
    pools = page.locator(".pools tbody tr")
    expect(pools).to_have_count(3)
    for version in ("1.1", "1.10"):
        pool = pools.filter(has=page.get_by_text(f"kv.engine_version {version}", exact=True))
        touch(pool.get_by_role("link"))
        expect(names(page)).to_have_text([f"prefill-{version}", f"decode-{version}"])
        expect(names(page).first).to_be_in_viewport()
    namespace.call("PUT", "/cordons/10.0.0.1", {})
    touch(listed(page, "Cordons").get_by_role("link"))
    expect(names(page)).to_have_text(["prefill-1.1", "decode-1.1"])
    touch(page.get_by_role("link", name="Show all"))
    expect(names(page)).to_have_count(5)


@pytest.mark.parametrize("action", ["Drain", "Undrain"])
def test_a_write_whose_reply_was_lost_can_be_repeated(page, namespace, action):
    def lose_reply(route):
        route.fetch()
        route.abort()

    namespace.boot("p0")
    if action == "Undrain":
        namespace.call("PUT", "/engines/p0/drain", {})
    visit(page, namespace, "engine=p0")
    page.route("**/drain", lose_reply, times=1)
    press(page, f"{action}…")
    press(page, action)
    shows(page, "#confirm", "repeating it is safe")
    state = {"Drain": "draining", "Undrain": "ready"}[action]
    expect(row(page, "p0")).to_contain_text(state)
    press(page, action)
    expect(page.locator("#confirm")).to_be_hidden()
    assert namespace.get("p0")["state"] == state


def test_advice_buttons_rows_and_menus_agree_with_the_registry(page, namespace):
    namespace.boot("p0")
    namespace.put("d0", registration("decode") | {"ready": False, "unready_reason": "its health check hangs"})
    namespace.release(namespace.boot("d1", "decode"), "crashed")
    namespace.boot("d2", "decode")
    visit(page, namespace, "engine=d1")
    expect(row(page, "d0")).to_contain_text("its health check hangs")
    shows(page, "#panel .findings", "give it a sticky drain")
    press(page, "Sticky drain…")
    press(page, "Sticky drain")
    eventually(lambda: namespace.get("d1").get("drain", {}).get("sticky"))
    visit(page, namespace, "engine=p0")
    menu = page.get_by_label("Pair with a decode")
    expect(menu.locator("optgroup option")).to_have_text(["d0 (unready)", "d1 (down)", "d2"])
    menu.select_option(label="d1 (down)")
    expect(page.locator("#panel h2")).to_have_text("p0 → d1")
