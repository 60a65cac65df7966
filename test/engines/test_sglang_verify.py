"""kvregistry probe and feed --verify on real SGLang, behind sglang-router with its default flags."""

import json

import blocked_prefill
from fleet import Fleet
from serving import get
from sglang_recipe import ROUTER, SGLang


class Measured(SGLang):
    def launch(self, role):
        return super().launch(role, flags=["--enable-metrics"])


def holds_blocks(engine):
    return any(load["num_used_tokens"] for load in json.loads(get(f"{engine.url}/v1/loads"))["loads"])


def test_a_prefill_that_cannot_transfer_gets_no_request_until_it_is_mended(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.start(*ROUTER, defaults=True)
        blocked_prefill.check(
            fleet,
            Measured(fleet),
            moved=lambda prefill, _: blocked_prefill.metric(prefill, "sglang:kv_transfer_total_mb_sum"),
            holds_blocks=holds_blocks,
        )
