"""kvregistry probe and feed --verify on real vLLM, behind vllm-router."""

import blocked_prefill
from fleet import Fleet
from test_vllm import KV_ROLES, ROUTER, Vllm, alias_distribution, launch, transferred_tokens

from installation import installed


class WithPrefixCache(Vllm):
    """A prompt that came twice would move no KV."""

    def launch(self, role):
        command, env = launch(self.fleet, KV_ROLES[role])
        return command, env | {"PYTHONPATH": installed(self.fleet.directory)}


def test_a_prefill_that_cannot_transfer_gets_no_request_until_it_is_mended(tmp_path):
    with Fleet(tmp_path) as fleet:
        alias_distribution(fleet.directory)
        kind, router = ROUTER
        # Its default policy keeps one client's requests on the first prefill.
        fleet.start(kind, [*router, "--policy", "round_robin"], defaults=True)
        blocked_prefill.check(
            fleet,
            WithPrefixCache(fleet),
            moved=lambda _, decode: transferred_tokens(decode),
            holds_blocks=lambda engine: blocked_prefill.metric(engine, "vllm:kv_cache_usage_perc") > 0,
        )
