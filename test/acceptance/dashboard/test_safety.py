"""Tokens, the page's policy, and text that looks like something else."""

import pytest
from playwright.sync_api import Error, expect
from screen import enter_token, names, press, shows, visit
from stand_ins import Namespace, make_token

from registry_process import RegistryProcess

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>\"'&amp;"


def test_token_is_asked_for_kept_out_of_urls_and_forgotten(page, tmp_path):
    file = tmp_path / "tokens.yaml"
    admin, router = make_token(file, "ops", "admin"), make_token(file, "viewer", "router", "team")
    urls = []
    page.on("request", lambda request: urls.append(request.url))

    with RegistryProcess(tmp_path / "data", "--tokens", file) as registry:
        Namespace(registry.url, "team", admin).boot("p0")
        page.goto(registry.url)
        shows(page, "#banner", "This registry needs a token")
        enter_token(page, "kvr_wrong")
        shows(page, "#banner", "not in this registry's token file")
        press(page, "Enter a token")
        enter_token(page, f" {router} ")
        # The token does not cover the default namespace, so the page opens the one that it does.
        expect(names(page)).to_have_text(["p0"])
        names(page).click()
        page.reload()
        press(page, "Evict…")
        press(page, "Evict")
        shows(page, "#confirm", "needs the role admin")
        press(page, "Cancel")

        press(page, "Token")
        enter_token(page, admin)
        press(page, "Drain…")
        press(page, "Drain")
        shows(page, "#panel .notice", "by ops")
        assert admin not in page.content()
        assert page.evaluate("JSON.stringify([localStorage, document.cookie])") == '[{},""]'
        press(page, "Token")
        press(page, "Forget token")
        shows(page, "#banner", "This registry needs a token")
        expect(names(page)).to_have_count(0)
    assert any(url.endswith("/team/watch") for url in urls)
    assert not any("kvr_" in url for url in [*urls, page.url])


def test_names_and_labels_stay_text_and_fit_a_phone(page, namespace):
    page.on("dialog", lambda dialog: page.faults.append(dialog.message))
    page.set_viewport_size({"width": 375, "height": 700})
    long_name = "p" * 128
    labels = {"<b>": MARKUP, "__proto__": "x", "unseen": "a\u202eb\x1b[31m\n", "long": "w" * 1024}
    namespace.boot(
        long_name, model=MARKUP, revision=MARKUP, labels=labels, endpoint="javascript://192.0.2.1/%0aalert(3)"
    )
    namespace.boot("constructor", "decode", model="__proto__", revision="r" * 256, kv={"hash": MARKUP})
    namespace.call("PUT", f"/engines/{long_name}/drain", {"reason": MARKUP})

    def is_inert():
        expect(page.locator("main img, main script, main a:not([href^='#'])")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 375

    visit(page, namespace)
    shows(page, "#panel", f"{MARKUP} cannot serve")
    is_inert()
    visit(page, namespace, f"engine={long_name}")
    shows(page, "#panel .notice", MARKUP)
    expect(page.locator("#panel .chip")).to_contain_text([f"<b>={MARKUP}", "__proto__=x", r"a\u202eb\u001b[31m\u000a"])
    is_inert()
    visit(page, namespace, f"producer={long_name}&consumer=constructor")
    shows(page, "#panel .findings", "<img src=x")
    is_inert()


def test_link_cannot_steer_requests_to_other_paths(page, namespace):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{namespace.url}/#ns=../../metrics%3F&engine=..&producer=%&consumer=%00")
    shows(page, "#connection", "Live")
    assert not any("metrics" in url.partition("#")[0] for url in urls)


def test_policy_refuses_markup_inline_code_and_frames(page, namespace):
    visit(page, namespace)
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<i>x</i>'")
    # The same server under another name is another origin.
    elsewhere = namespace.url.replace("127.0.0.1", "localhost")
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate("url => fetch(url, {mode: 'no-cors'})", f"{elsewhere}/healthz")
    page.goto(f"{namespace.url}/healthz")
    with page.expect_console_message(lambda line: "frame-ancestors" in line.text):
        page.evaluate("document.body.append(Object.assign(document.createElement('iframe'), {src: '/'}))")
    page.goto("about:blank")
    page.faults.clear()
