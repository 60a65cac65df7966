"""A pair's verdict, what two engines both claim, and engines that are starting."""

from playwright.sync_api import expect
from screen import row, shows, visit
from stand_ins import registration


def test_a_pair_says_what_is_unchecked(page, namespace):
    namespace.boot("p0", connector="sglang", kv={"block_size": 32})
    namespace.boot("d0", "decode", connector="sglang")
    visit(page, namespace, "producer=p0&consumer=d0")
    shows(page, "#panel", "Their specs can pair.")
    shows(page, "#panel", "Unchecked, because a side does not give them: kv.dtype, kv.block_size")


def boot_with(namespace, name, role, **model):
    body = registration(role, revision="")
    body["model"] |= model
    namespace.put(name, body)


def test_a_doubtful_pair_has_its_doubts_and_its_links(page, namespace):
    boot_with(namespace, "p0", "prefill", context_length=4096)
    boot_with(namespace, "d0", "decode", context_length=32768)
    visit(page, namespace, "producer=p0&consumer=d0")
    shows(page, "#panel", "They may pair.")
    shows(page, "#panel .findings", "model.context_length is 4096 on the producer and 32768 on the consumer")
    expect(page.locator(".differs")).to_have_text(["model.context_length409632768"])
    expect(page.locator("svg.links")).to_be_visible()


def test_pools_that_differ_only_in_weights_are_told_apart(page, namespace):
    for digest in ("aaaa", "bbbb"):
        boot_with(namespace, f"p-{digest}", "prefill", weights=f"s1:{digest}")
        boot_with(namespace, f"d-{digest}", "decode", weights=f"s1:{digest}")
    visit(page, namespace, "")
    expect(page.locator(".group h2")).to_have_text(["qwen3-8b weights aaaa", "qwen3-8b weights bbbb"])
    shows(page, "#panel .pools", "weights aaaa")
    shows(page, "#panel .pools", "weights bbbb")
    shows(page, "#panel .rollout", "2 of 4 engines run weights bbbb")
    visit(page, namespace, "producer=p-aaaa&consumer=d-bbbb")
    shows(page, "#panel", "They cannot pair.")
    expect(page.locator(".differs")).to_have_text(["model.weightss1:aaaas1:bbbb"])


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


def test_an_engine_shows_its_kv_event_sources(page, namespace):
    source = {"dp": 0, "endpoint": "tcp://192.0.2.10:5557", "topic": "<b>kv</b>", "block_size": 16}
    namespace.put("p0", registration("prefill") | {"kv_events": [source]})
    visit(page, namespace, "engine=p0")
    shows(page, "#panel", "dp 0 at tcp://192.0.2.10:5557 (topic <b>kv</b>, block size 16)")
