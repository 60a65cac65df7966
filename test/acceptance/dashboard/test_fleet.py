"""What the page says of a fleet."""

import pytest
from playwright.sync_api import expect
from screen import listed, names, press, row, shows, visit
from stand_ins import Namespace, registration


def test_groups_count_ready_sides_and_follow_the_stream(page, namespace):
    visit(page, namespace)
    shows(page, "#fleet", "has no engines")
    namespace.boot("p10")
    namespace.boot("p9")
    namespace.boot("canary", revision="next")
    decode = namespace.boot("d0", "decode")
    expect(names(page)).to_have_text(["p9", "p10", "d0", "canary"])
    expect(page.locator(".sides")).to_have_text(["2/2 prefill1/1 decode ready", "1/1 prefill0/0 decode ready"])
    expect(page.locator(".lack")).to_have_text(["1 in no pool"])

    namespace.release(decode, "crashed")
    expect(row(page, "d0")).to_contain_text("crashed")
    expect(page.locator(".lack")).to_have_text(["cannot serve"] * 2)
    namespace.boot("either", "both")
    expect(page.locator(".sides").first).to_have_text("3/3 prefill1/2 decode ready")
    expect(page.locator(".lack")).to_have_count(1)


def test_first_screen_tells_what_restarted_what_is_missing_and_what_cannot_pair(page, namespace):
    namespace.release(namespace.boot("p0"), "crashed")
    namespace.boot("p0", kv={"dtype": "bfloat16"})
    namespace.boot("d0", "decode", kv={"dtype": "bfloat16"})
    namespace.boot("d1", "decode", kv={"dtype": "fp8"})
    namespace.boot("d2", "decode", tp=4, absent=[2])
    namespace.release(namespace.boot("retired", model="old"))
    namespace.boot("d3", "decode", kv={"dtype": "bfloat16"}, warnings=["its clock is off"])
    visit(page, namespace)
    press(page, "1 thing worth knowing")
    told = [finding["detail"] for finding in namespace.call("GET", "/findings")["findings"]]
    expect(listed(page, "Findings")).to_contain_text(told)
    expect(listed(page, "Findings")).to_contain_text(["d2 lacks 1 of its ranks", "d1 cannot pair with p0"])
    expect(listed(page, "Restarts")).to_contain_text(["The boot before crashed"])
    page.get_by_role("link", name="p0 → d1").click()
    shows(page, "#panel .findings", 'kv_mismatchkv.dtype is "bfloat16" on the producer and "fp8"')
    expect(page.locator(".differs")).to_have_text(["kv.dtypebfloat16fp8"])


def test_pools_a_rollout_cordons_and_events_follow_the_fleet(page, two_sides):
    shown, fleet = two_sides
    for name, role in [("p0", "prefill"), ("p1", "prefill"), ("d0", "decode"), ("d1", "decode")]:
        fleet.boot(name, role, revision="a")
    visit(page, shown)
    expect(page.locator(".pools tbody td:not(:first-child)")).to_have_text(["2", "2"])
    expect(page.locator(".rollout")).to_have_count(0)
    fleet.boot("p0", revision="b")
    fleet.boot("d0", "decode", revision="b")
    shows(page, ".rollout", "2 of 4 engines run b, and 2 of those are ready")
    expect(page.locator(".pools tbody a")).to_have_text(["qwen3-8b@a", "qwen3-8b@b"])
    fleet.call("PUT", "/cordons/node-9", {"reason": "new driver"})
    expect(listed(page, "Cordons")).to_contain_text(["node-9: new driver"])
    expect(page.locator(".timeline li")).to_contain_text(
        ["Host node-9 was cordoned: new driver", "d0 restarted with b", "d0 was replaced", "p0 started with a"]
    )


def test_engine_that_went_down_long_ago_stays_listed(page, namespace):
    namespace.release(namespace.boot("p0"), "crashed")
    # Stands in for a snapshot after ten minutes, which leaves the engine out.
    empty = 'event: snapshot\ndata: {"engines": [], "settled": true}\n\n'
    page.route("**/watch", lambda route: route.fulfill(body=empty))
    visit(page, namespace)
    expect(row(page, "p0")).to_contain_text("crashed")


def test_rank_grid_and_timeline_follow_a_boot(page, namespace):
    first = namespace.boot("p0", dp=2, tp=2)
    visit(page, namespace, "engine=p0")
    expect(page.locator(".ranks .present")).to_have_count(4)
    second = namespace.boot("p0", dp=2, tp=2, absent=[2], host="192.0.2.11")
    expect(page.locator(".ranks .missing")).to_have_attribute("title", "dp=1/tp=0: missing")
    expect(page.locator(".boots code")).to_have_text([second["boot_id"][:8], first["boot_id"][:8]])
    expect(page.locator(".boots b")).to_have_text(["running", "superseded"])
    shows(page, "#panel .facts tbody", "192.0.2.113, from dp=0/tp=0")
    shows(page, "#panel .facts tbody", "s of 300s")
    namespace.release(second, "crashed")
    expect(page.locator(".boots b")).to_have_text(["crashed", "superseded"])
    shows(page, "#panel", "This boot is over: crashed")


def test_ranks_that_need_not_register_are_not_missing(page, namespace):
    namespace.boot("p0", parallel={"pcp": 2})
    namespace.boot("d0", "decode", workerless=True, workers=[])
    visit(page, namespace, "engine=p0")
    expect(page.locator(".ranks .rank")).to_have_class(["rank present", "rank spare"])
    row(page, "d0").get_by_role("link").click()
    shows(page, "#panel", "It is workerless")


def test_pair_is_drawn_as_the_server_plans_it(page, namespace):
    mla = {"model": {"name": "m", "layers": 4, "mla": True}}
    namespace.put("p0", registration(tp=4, absent=[3]) | mla)
    namespace.put("d0", registration("decode", tp=2) | mla)
    visit(page, namespace, "engine=d0")
    page.get_by_label("Pair with a prefill").select_option("p0")
    links = namespace.call("GET", "/plan?producer=p0&consumer=d0")["links"]
    assert {link["action"] for link in links} == {"transfer", "notify"}
    drawn = [
        f"tp={link['producer']['tp']} → tp={link['consumer']['tp']}: {link['action']}, layers 0 to 3" for link in links
    ]
    expect(page.locator(".links path title")).to_have_text(drawn)
    expect(page.locator(".links .missing text")).to_have_text("tp=3")
    shows(page, "#panel", "p0 is incomplete")
    page.reload()
    expect(page.locator(".links path")).to_have_count(len(links))
    namespace.boot("p0", tp=3)
    shows(page, "#panel", "tp_not_divisible")
    page.go_back()
    shows(page, "#panel h2", "d0")


def test_search_and_state_filter(page, namespace):
    namespace.boot("alpha", host="node-7.example", labels={"zone": "west"})
    beta = namespace.boot("beta", labels={"zone": "east"}, ready=False)
    visit(page, namespace)
    for query, found in [
        ("ALPH", ["alpha"]),
        (beta["workers"][0]["engine_id"], ["beta"]),
        ("node-7", ["alpha"]),
        ("zone=east", ["beta"]),
        ("zone=east node-7", []),
        (" zone ", ["alpha", "beta"]),
    ]:
        page.get_by_label("Search").fill(query)
        expect(names(page)).to_have_text(found)
    page.get_by_role("link", name="1 unready").click()
    page.reload()
    expect(names(page)).to_have_text(["beta"])
    expect(page.get_by_label("Search")).to_have_value(" zone ")


def test_namespaces_do_not_mix(page, namespace):
    other = Namespace(namespace.url, f"{namespace.name}-b")
    namespace.boot("ours")
    other.boot("theirs")
    visit(page, namespace, "engine=theirs")
    shows(page, "#panel", "has no engine theirs")
    page.get_by_label("Namespace").select_option(other.name)
    expect(names(page)).to_have_text(["theirs"])
    page.go_back()
    expect(names(page)).to_have_text(["ours"])
    expect(page.get_by_label("Namespace")).to_have_value(namespace.name)


def test_keyboard_alone_finds_opens_and_drains(page, namespace):
    for name in ["other", "p0", "p1"]:
        namespace.boot(name, labels={"pool": name[0]})
    visit(page, namespace)
    expect(names(page)).to_have_count(3)
    page.keyboard.type("/pool=p")
    for key in ["ArrowDown", "j", "j", "k", "ArrowDown"]:
        page.keyboard.press(key)
    expect(names(page).last).to_be_focused()
    # A change of the fleet must not take the focus away.
    namespace.boot("a0", labels={"pool": "p"})
    expect(names(page)).to_have_text(["a0", "p0", "p1"])
    page.keyboard.press("Enter")
    expect(page.locator("#panel")).to_be_focused()
    for key in ["Tab", "Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    page.keyboard.type("jk/ test\n")
    expect(row(page, "p1")).to_contain_text("draining")
    assert namespace.get("p1")["reason"] == "jk/ test"
    expect(page.locator("#confirm")).to_be_hidden()
    page.keyboard.press("Escape")
    shows(page, "#panel", "Needs attention")
    expect(names(page).last).to_be_focused()


@pytest.mark.parametrize("system", ["light", "dark"])
def test_theme_follows_the_system_until_chosen(page, namespace, system):
    colours = {"light": "rgb(244, 245, 247)", "dark": "rgb(14, 17, 22)"}
    page.emulate_media(color_scheme=system)
    visit(page, namespace)
    for theme in [system, "light", "dark"]:
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", colours[theme])
        page.locator("#theme").click()


def test_page_works_under_a_path_prefix(page, namespace):
    namespace.boot("p0")
    prefixed = f"{namespace.url}/tools/registry/"

    def proxy(route):
        assert route.request.url.startswith(prefixed)
        route.continue_(url=route.request.url.replace(prefixed, f"{namespace.url}/"))

    page.route("**", proxy)
    page.goto(f"{prefixed}#ns={namespace.name}&engine=p0")
    expect(page.locator(".ranks .present")).to_have_count(1)
