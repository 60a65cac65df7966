"""Finding an engine, and keeping one's place. On a desktop and on a phone."""

import pytest
from playwright.sync_api import expect
from screen import DEVICES, names, press, row, shows, touch, visit
from stand_ins import Namespace

from registry_process import eventually

# The plain words that a line's end cuts in two.
BROKEN_WORDS = """() => {
    const broken = [];
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const { 0: word, index } of texts.currentNode.data.matchAll(/[a-z]{2,16}/gi)) {
            const range = new Range();
            range.setStart(texts.currentNode, index);
            range.setEnd(texts.currentNode, index + word.length);
            if (new Set([...range.getClientRects()].map(({ top }) => top)).size > 1) broken.push(word);
        }
    }
    return broken;
}"""


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]


@pytest.mark.parametrize("part", ["#fleet tbody", ".timeline"])
def test_back_and_reload_keep_the_place(page, namespace, part):
    for i in range(80):
        namespace.boot(f"e{i}", "both")
    visit(page, namespace)
    press(page, "Show all 80")
    press(page, "Show earlier events")
    expect(page.locator(".timeline li")).to_have_count(80)
    link = page.locator(part).get_by_role("link", name="e60" if part == "#fleet tbody" else "e20", exact=True)
    link.evaluate("link => link.scrollIntoView({block: 'center'})")
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY + document.getElementById('panel').scrollTop") > 800
    top = link.bounding_box()["y"]

    def is_back():
        expect(page.locator(".timeline li")).to_have_count(80)
        eventually(lambda: abs(link.bounding_box()["y"] - top) < 20)

    for leave in (page.go_back, lambda: page.keyboard.press("Escape")):
        touch(link)
        expect(page.locator("#panel h2")).to_be_in_viewport()
        leave()
        is_back()
    page.reload()
    is_back()


def test_the_fleet_and_a_search_result_are_in_view_and_legible(page, namespace):
    namespace.boot("decode-0", "decode", tp=4, absent=[2])
    namespace.boot("decode-1", "decode", ready=False, unready_reason="the scheduler stopped answering")
    for i in range(12):
        namespace.release(namespace.boot(f"prefill-{i}", host=f"node-{i}"), "crashed")
    namespace.boot("either", "both", model="another")
    visit(page, namespace)
    shows(page, "#panel", "cannot serve")
    expect(names(page).first).to_be_in_viewport()
    expect(page.get_by_text("qwen3-8b cannot serve").filter(visible=True).first).to_be_in_viewport()
    state, note = (row(page, "decode-0").locator(part).bounding_box() for part in (".state", ".note-cell"))
    assert note["x"] >= state["x"] + state["width"] or note["y"] >= state["y"] + state["height"]
    assert page.evaluate(BROKEN_WORDS) == []

    touch(row(page, "decode-0").get_by_role("link"))
    shows(page, "#panel", "lease left")
    assert page.evaluate(BROKEN_WORDS) == []
    page.get_by_label("Search").fill("node-11")
    expect(names(page)).to_have_text(["prefill-11"])
    expect(names(page)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_an_exact_match_in_another_namespace_is_offered_and_no_other_is_opened(page, namespace):
    host = f"node-{namespace.name}"
    other = Namespace(namespace.url, f"{namespace.name}-b")
    other.boot("theirs", host=host)
    namespace.boot("near", host=f"{host}0")
    visit(page, namespace)
    expect(names(page)).to_have_text(["near"])
    search, offer = page.get_by_label("Search"), page.get_by_role("link", name=f"{other.name}/theirs")
    search.fill(f"tcp://{host}")
    shows(page, "#fleet", f"It is not in namespace {namespace.name}")
    search.fill(host)
    search.press("Enter")
    expect(offer).to_be_focused()
    assert "engine=" not in page.url
    page.keyboard.press("Enter")
    expect(page).to_have_title(f"theirs · {other.name} · kvregistry")


def test_a_match_that_the_state_filter_hides_is_offered(page, namespace):
    namespace.boot("p1", labels={"zone": "a"})
    namespace.boot("p10", ready=False)
    visit(page, namespace, "state=unready")
    search = page.get_by_label("Search")
    search.fill("zone=a")
    expect(page.get_by_role("link", name="Show 1 engine in other states")).to_be_visible()
    search.fill("p1")
    search.press("Enter")
    expect(page.locator("#panel h2")).to_have_text("p1")


@pytest.mark.parametrize("text", ["192.0.2.2", "tcp://192.0.2.2"])
def test_arrow_down_before_the_answer_ends_on_the_match(page, namespace, text):
    namespace.boot("a-near", host="192.0.2.20")
    namespace.boot("p0", host="192.0.2.2")
    held = []
    page.route("**/resolve?*", lambda route: held.append(route), times=1)
    visit(page, namespace)
    expect(names(page)).to_have_count(2)
    page.get_by_label("Search").fill(text)
    page.keyboard.press("ArrowDown")
    eventually(lambda: page.wait_for_timeout(20) or held)
    held[0].continue_()
    expect(page.locator(".exact tbody a")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#panel h2")).to_have_text("p0")


def test_the_focus_follows_an_engine_into_another_group(page, namespace):
    namespace.boot("p0")
    visit(page, namespace)
    names(page).focus()
    namespace.boot("p0", revision="next")
    shows(page, ".group h2", "next")
    expect(names(page)).to_be_focused()
