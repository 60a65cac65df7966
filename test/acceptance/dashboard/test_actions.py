"""Drain, undrain and evict."""

import pytest
from playwright.sync_api import expect
from screen import press, row, shows, visit


def test_drain_and_evict_ask_first(page, namespace):
    namespace.boot("p0")
    visit(page, namespace, "engine=p0")
    press(page, "Drain…")
    shows(page, "#confirm", "It is the last ready prefill")
    namespace.boot("p1")
    expect(page.locator("#confirm .notice")).to_have_count(0)
    press(page, "Cancel")
    press(page, "Evict…")
    page.keyboard.press("Enter")  # The focus starts on Cancel.
    expect(page.locator("#confirm")).to_be_hidden()
    assert namespace.get("p0")["state"] == "ready"

    press(page, "Drain…")
    page.get_by_label("Reason").fill("new kernel")
    page.get_by_label("across restarts").check()
    press(page, "Drain")
    shows(page, "#panel .notice", "across restarts: new kernel")
    assert namespace.get("p0")["drain"]["sticky"]
    press(page, "Undrain…")
    press(page, "Undrain")
    expect(row(page, "p0")).to_contain_text("ready")
    press(page, "Evict…")
    press(page, "Evict")
    expect(row(page, "p0")).to_contain_text("evicted")
    expect(page.locator("#panel .buttons button")).to_have_text(["Sticky drain…"])


@pytest.mark.parametrize("action", ["Drain", "Undrain", "Evict"])
def test_write_never_reaches_a_boot_that_started_after_the_question(page, namespace, action):
    first = namespace.boot("p0")
    if action == "Undrain":
        namespace.call("PUT", "/engines/p0/drain", {"sticky": True})
    visit(page, namespace, "engine=p0")
    press(page, f"{action}…")
    namespace.boot("p0")
    before = namespace.get("p0")
    shows(page, "#confirm", "It has just restarted")
    shows(page, "#confirm code", first["boot_id"][:8])
    press(page, action)
    shows(page, "#confirm", "Nothing was changed")
    assert namespace.get("p0") == before
