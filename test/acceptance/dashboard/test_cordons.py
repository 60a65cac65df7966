"""Cordoned hosts, and the transfer fabric."""

from playwright.sync_api import expect
from screen import press, row, shows, visit


def test_a_cordon_and_a_fabric_are_shown_for_what_they_are(page, namespace):
    namespace.boot("p0", kv={"fabric": "ib-1"})
    namespace.boot("d0", "decode", host="192.0.2.20", kv={"fabric": "ib-2"})
    visit(page, namespace, "producer=p0&consumer=d0")
    shows(page, "#panel tr.differs", "kv.fabricib-1ib-2")
    visit(page, namespace, "engine=p0")
    shows(page, "#panel dl", "fabric=ib-1")

    namespace.call("PUT", "/cordons/192.0.2.10", {"reason": "<b>new kernel</b>"})
    expect(row(page, "p0")).to_contain_text("host 192.0.2.10 is cordoned: <b>new kernel</b>")
    shows(page, "#panel .notice", "(<b>new kernel</b>). Nothing there is routed to until it is uncordoned")
    expect(page.locator("#panel .buttons button")).to_have_text(["Drain…", "Uncordon…", "Evict…"])

    namespace.call("PUT", "/engines/p0/drain", {})
    press(page, "Undrain…")
    shows(page, "#confirm", "is cordoned, so it stays out of routing")
    press(page, "Undrain")
    expect(page.locator("#panel .buttons button")).to_have_text(["Drain…", "Uncordon…", "Evict…"])
    expect(row(page, "p0")).to_contain_text("draining")

    namespace.call("DELETE", "/cordons/192.0.2.10")
    expect(row(page, "p0")).to_contain_text("ready")
    expect(page.locator("#panel .notice")).to_have_count(0)
