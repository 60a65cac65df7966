"""Takes the manual's screenshots of a fleet of stand-ins: screenshot.py DIRECTORY."""

import sys
import tempfile
import time
import uuid

from chromium import chromium
from stand_ins import Namespace

from registry_process import RegistryProcess


def populate(namespace: Namespace) -> None:
    def boot(name, role, host, **fields):
        usual = {"connector": "nixl", "kv": {"dtype": "bfloat16", "block_size": 16}, "labels": {"zone": "a"}}
        return namespace.boot(
            name, role, host=f"192.0.2.{host}", endpoint=f"http://192.0.2.{host}:8100", **usual | fields
        )

    large = {"model": "deepseek-v3", "revision": "e815299", "dp": 2, "tp": 8}
    boot("prefill-0", "prefill", 10, tp=2)
    boot("prefill-1", "prefill", 11, tp=2)
    boot("decode-0", "decode", 20, tp=4)
    boot("decode-1", "decode", 21, tp=4)
    boot("decode-2", "decode", 22, tp=4, kv={"dtype": "fp8", "block_size": 16})
    boot("prefill-canary", "prefill", 12, tp=2, revision="47719a2")
    boot("ds-prefill-0", "prefill", 30, **large)
    boot("ds-decode-0", "decode", 40, **large)
    namespace.call("PUT", "/engines/decode-1/drain", {"reason": "kernel upgrade"})
    namespace.call("PUT", "/cordons/192.0.2.50", {"reason": "new driver"})
    for seconds in (9, 4):
        doomed = boot("ds-decode-1", "decode", 41, **large)
        time.sleep(seconds)
        namespace.release(doomed, "crashed")
        time.sleep(1)
    boot("prefill-1", "prefill", 11, tp=2)
    boot("ds-decode-1", "decode", 41, absent=[13], **large)
    held = {"status": "held", "against": "decode-0", "reason": "model.revision differs: they must be equal"}
    report = {
        "kind": "sglang-router",
        "router": "http://192.0.2.1:30000",
        "ttl_seconds": 300,
        "selector": {"model": "qwen3-8b"},
        "models": [{"model": "qwen3-8b", "prefill": 2, "decode": 1, "engines": ["decode-0", "prefill-0", "prefill-1"]}],
        "engines": [held | {"name": "prefill-canary"}],
    }
    namespace.call("PUT", f"/feed-leases/{uuid.uuid4()}", report)
    time.sleep(3)


def main(directory: str) -> None:
    with tempfile.TemporaryDirectory() as data, RegistryProcess(data) as registry, chromium() as browser:
        populate(Namespace(registry.url))
        for name, fragment, scheme, drawn in [
            ("dashboard", "", "light", "text=cannot pair"),
            ("dashboard-engine", "engine=ds-decode-1", "dark", ".rank.missing"),
            ("dashboard-pair", "producer=prefill-0&consumer=decode-0", "light", "svg.links"),
        ]:
            page = browser.new_page(viewport={"width": 1400, "height": 1100}, color_scheme=scheme)
            page.goto(f"{registry.url}/#{fragment}")
            page.wait_for_selector(drawn)
            page.wait_for_selector("text=2 restarts")
            page.wait_for_selector("text=Loading…", state="detached")
            (page.locator("#panel") if fragment else page).screenshot(path=f"{directory}/{name}.png")


if __name__ == "__main__":
    main(sys.argv[1])
