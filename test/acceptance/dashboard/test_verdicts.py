"""What a plan could not compare, what two engines both claim, and engines that are starting."""

from playwright.sync_api import expect
from screen import row, shows, visit


def test_a_pair_says_what_is_unchecked(page, namespace):
    namespace.boot("p0", connector="sglang", kv={"block_size": 32})
    namespace.boot("d0", "decode", connector="sglang")
    visit(page, namespace, "producer=p0&consumer=d0")
    shows(page, "#panel", "Their specs can pair.")
    shows(page, "#panel", "Unchecked, because a side does not give them: kv.dtype, kv.block_size")


def test_what_two_engines_claim_is_flagged(page, namespace):
    for name in ("p0", "p1"):
        namespace.boot(name, bootstrap={"host": "192.0.2.10", "port": 8998})
    claim = "p0, p1 each claim the bootstrap 192.0.2.10:8998."
    visit(page, namespace, "")
    shows(page, "#panel", claim)
    visit(page, namespace, "engine=p1")
    shows(page, "#panel", claim)


def test_a_starting_engine_is_listed_without_a_model_and_its_exit_is_shown(page, namespace):
    body = namespace.boot("new", "", model="", revision="", workers=[], provisional=True)
    visit(page, namespace, "")
    expect(row(page, "new")).to_contain_text("starting")
    shows(page, ".group h2", "Model not known yet")
    expect(page.locator("body")).not_to_contain_text("no ready")
    visit(page, namespace, "engine=new")
    shows(page, "#panel", "Its spec is provisional")
    namespace.release(body, "crashed&exit_code=137&signal=SIGKILL")
    shows(page, "#panel .boots", "exit code 137, SIGKILL")
