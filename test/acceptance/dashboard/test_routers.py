"""Each router and what it holds, at desktop and phone size."""

import contextlib
import subprocess
import uuid

import pytest
from playwright.sync_api import expect
from screen import DEVICES, listed, press, shows, touch, visit

from registry_process import binary, clean_environment


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]


def report(namespace, router="http://gateway:30000", lease=None, **fields):
    """Stands in for a feed."""
    body = {"kind": "smg", "router": router, "ttl_seconds": 300} | fields
    namespace.call("PUT", f"/feed-leases/{lease or uuid.uuid4()}", body)


@contextlib.contextmanager
def real_feed(namespace, file):
    """It writes llm-d's file, and dials no engine."""
    command = [binary(), "feed", "llm-d", file, "--on-expiry", "remove", "--server", namespace.url]
    with subprocess.Popen([*command, "-n", namespace.name], env=clean_environment()) as feed:
        try:
            yield feed
        finally:
            feed.kill()


def fits(page) -> bool:
    return page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


def test_a_real_feed_is_followed_through_a_switch_and_its_stop(page, namespace, tmp_path):
    def boot(name, role, host, revision):
        address = f"192.0.2.{host}"
        return namespace.boot(name, role, host=address, endpoint=f"http://{address}:8000", revision=revision)

    old = boot("p0", "prefill", 1, "a")
    boot("d0", "decode", 2, "a")
    visit(page, namespace)
    router = listed(page, "Routers")
    with real_feed(namespace, tmp_path / "endpoints.yaml") as feed:
        expect(router).to_contain_text("llm-d · Feed live")
        expect(router).to_contain_text("qwen3-8b: 1 prefill, 1 decoded0, p0")
        boot("p1", "prefill", 3, "b")
        boot("d1", "decode", 4, "b")
        expect(router).to_contain_text("held p1 against d0")
        namespace.release(old)
        expect(router).to_contain_text("1 decoded1, p1held d0 against p1")
        shows(page, ".timeline", "switched pools: from d0, p0 to d1, p1")
        shows(page, ".timeline", "no longer holds back d1, p1")
        assert fits(page)
        feed.terminate()
        expect(router).to_have_count(0)


def test_a_failed_engine_shows_its_leg_and_its_probe(page, namespace):
    for name, role in [("p0", "prefill"), ("p1", "prefill"), ("d0", "decode")]:
        namespace.boot(name, role)
    reason = "<b>no answer</b> " + "x" * 300
    report(
        namespace,
        models=[{"model": "qwen3-8b", "prefill": 1, "decode": 1, "engines": ["d0", "p0"]}],
        engines=[{"name": "p1", "status": "failed", "against": "d0", "leg": "decode", "reason": reason}],
    )
    visit(page, namespace)
    expect(listed(page, "Routers")).to_contain_text(f"failed p1 with d0, on the decode leg{reason}")
    assert fits(page)
    touch(listed(page, "Routers").get_by_role("link", name="p1"))
    shows(page, "#panel h2", "p1")
    shows(page, "#panel", f"kvregistry probe p1 d0 -n {namespace.name} --server")


def test_a_router_in_trouble_comes_first_and_marks_no_healthy_engine(page, namespace):
    namespace.boot("p0")
    namespace.boot("d0", "decode")
    whole = {"model": "qwen3-8b", "prefill": 1, "decode": 1, "engines": ["d0", "p0"]}
    for n in range(7):
        report(namespace, f"http://gateway-{n}", models=[whole])
    lease = uuid.uuid4()
    report(namespace, "http://last", lease, models=[whole | {"prefill": 0, "engines": ["d0"]}])
    visit(page, namespace)
    first = listed(page, "Routers").first
    expect(listed(page, "Findings")).to_contain_text("The router http://last has no prefill engine of qwen3-8b")
    expect(first).to_contain_text("http://lastsmg · Feed liveqwen3-8b: 0 prefill, 1 decode")
    expect(first).to_have_class("bad")
    expect(page.locator("#fleet :is(.lack, .troubled)")).to_have_count(0)
    press(page, "and 2 more")
    expect(listed(page, "Routers")).to_have_count(8)
    report(namespace, "http://last", lease, models=[whole], error="connection refused")
    expect(first).to_contain_text("unreachable connection refusedWhen it was last seen:qwen3-8b: 1 prefill")


def test_a_lost_feed_can_be_forgotten(page, namespace):
    report(namespace, ttl_seconds=2)
    visit(page, namespace)
    expect(listed(page, "Routers")).to_contain_text("Feed lost at")
    shows(page, ".timeline", "The feed of http://gateway:30000 was lost")
    expect(listed(page, "Findings")).to_contain_text("kvregistry feeds --forget")
    press(page, "Forget…")
    press(page, "Forget")
    expect(listed(page, "Routers")).to_have_count(0)
    expect(listed(page, "Findings")).to_have_count(0)


def test_no_answer_on_feeds_does_not_pass_for_no_router(page, namespace):
    namespace.boot("p0")
    page.route("**/feeds", lambda route: route.fulfill(status=503, body="busy"))
    visit(page, namespace)
    shows(page, "#panel section:has(h3:text('Routers'))", "No answer yet")
    shows(page, "#connection", "Partly live")
