"""Each connector's own rules. It mirrors the Go package plan."""

from collections.abc import Callable

from ._pair import Pair, Report, either_divides, has_draft
from ._tables import Subject, differ

_PACKED_LAYERS = ("BLHNC", "BLNHC", "BHLNC")
_SCATTERED_BLOCKS = ("LHBNC", "BHLNC")
# NIXL compares the attention kernel's block sizes. vLLM enlarges a hybrid's blocks beyond the largest of those.
_MAX_KERNEL_BLOCK = 256


def _check_equal_blocks(p: Pair) -> None:
    if differ(*p.block_sizes):
        p.fail("kv_mismatch", p.blocks, f"{p.name} needs them equal")


def _check_layouts(p: Pair, report: Report, splits_heads: bool) -> None:
    """Checks a connector that copies blocks without converting their layout."""
    if p.mla:
        return
    if differ(*p.layout_names):
        report("kv_mismatch", p.layouts, f"{p.name} needs them equal")
    elif splits_heads and any(p.interleaved):
        rule = f"between tp {p.p.tp} and tp {p.c.tp}, {p.name} needs each head contiguous, as in HND (LBHNC)"
        report("kv_mismatch", p.layouts, rule)


def _check_single_consumer_stage(p: Pair) -> None:
    if p.c.pp > 1:
        p.limit("pp_mismatch", p.pp, f"{p.name} needs 1 on the consumer")


def _check_same_split(p: Pair) -> None:
    if p.p.pp != p.c.pp:
        return
    # The split that stands in for an absent one is vLLM's, and SGLang's own may be the other side's.
    report = p.unknown if p.name == "sglang" and not (p.p.pp_layers and p.c.pp_layers) else p.fail
    # vLLM gives the spare layers to the stages just before the last one.
    stages = p.p.pp
    even, spare = divmod(p.layers, stages)
    default = [even + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
    for stage, (a, b) in enumerate(zip(p.p.pp_layers or default, p.c.pp_layers or default, strict=False)):
        if a != b:
            rule = f"{p.name} pairs equal pipelines stage by stage"
            report("pp_mismatch", Subject(f"parallel.pp_layers[{stage}]", a, b), rule)
            return


def _generic(p: Pair) -> None:
    if p.both_have("unequal_dcp"):
        _unequal_dcp(p)
    else:
        _equal_dcp(p)
    if differ(*p.block_sizes) and (p.p.dcp > 1 or p.c.dcp > 1):
        p.fail("kv_mismatch", p.blocks, "DCP deals out whole blocks, so they must be equal")


def _equal_dcp(p: Pair) -> None:
    if p.p.dcp != p.c.dcp:
        p.limit("dcp_mismatch", p.dcp, "they must be equal unless both engines have the feature unequal_dcp")
    elif p.p.dcp <= p.p.pcp or p.c.tp == p.p.tp * p.p.pcp or not p.heads:
        pass  # Each consumer worker finds its shard among its TP-mapped workers, or nothing is known of the heads.
    elif p.p.tp % p.heads or p.p.tp // p.heads * p.p.pcp % p.p.dcp:
        rule = (
            f"the producer's DCP groups span several of the {p.heads} KV heads, so tp {p.p.tp} cannot feed tp {p.c.tp}"
        )
        p.fail("dcp_mismatch", p.dcp, rule)


def _unequal_dcp(p: Pair) -> None:
    tp, pcp, dcp = p.p.tp, p.p.pcp, p.p.dcp
    if dcp == 1 and p.c.dcp == 1:
        return
    if not p.mla:
        p.limit("dcp_mismatch", p.dcp, "with unequal_dcp, DCP needs model.mla to be true")
    if pcp > 1 and dcp == 1:
        p.limit(
            "dcp_mismatch", p.dcp, f"a producer that replicates its cache over pcp {pcp} cannot feed a DCP consumer"
        )
    elif pcp > 1 and (tp > 1 or dcp != pcp):
        p.limit(
            "dcp_mismatch",
            p.dcp,
            f"with unequal_dcp, a producer with PCP and DCP needs tp 1 and dcp equal to pcp, not tp {tp} and pcp {pcp}",
        )
    elif dcp not in (1, tp * pcp) or p.c.dcp not in (1, p.c.tp):
        p.limit(
            "dcp_mismatch",
            p.dcp,
            f"with unequal_dcp, each must be 1 or its engine's whole TP size ({tp * pcp} and {p.c.tp})",
        )
    elif not either_divides(dcp, p.c.dcp):
        p.limit("dcp_mismatch", p.dcp, "one must divide the other")
    elif p.hybrid and dcp != p.c.dcp:
        p.limit("dcp_mismatch", p.dcp, "they must be equal for a hybrid model")
    if tp == 1 and dcp > 1 and not either_divides(pcp, p.c.tp):
        rule = f"the producer's counts as its TP size, so it and the consumer's tp of {p.c.tp} must divide one another"
        p.limit("tp_not_divisible", p.pcp, rule)


def _nixl(p: Pair) -> None:
    _generic(p)
    _check_single_consumer_stage(p)
    views = p.both_have("layer_views")
    if p.p.pp > 1:
        if p.hybrid and not views:
            p.limit("pp_mismatch", p.pp, "nixl needs 1 on the producer of a hybrid model")
        elif p.hybrid and p.mla:
            p.limit("pp_mismatch", p.pp, "nixl needs 1 on the producer of a hybrid model with MLA")
        elif not p.both_have("pipeline_pull"):
            rule = "nixl needs 1 on the producer unless both engines have the feature pipeline_pull"
            p.fail("pp_mismatch", p.pp, rule)
        elif p.p.dcp > 1 or p.c.dcp > 1:
            p.limit("pp_mismatch", p.pp, "nixl needs 1 on the producer with DCP")
        elif any(layout in _PACKED_LAYERS for layout in p.layout_names):
            p.limit("kv_mismatch", p.layouts, f"from pp {p.p.pp}, nixl needs each layer apart, as in HND (LBHNC)")
    if views:
        _nixl_views(p)
        return
    _nixl_heads(p, "producer")
    _nixl_blocks(p, "producer")
    if not p.permutes:
        _check_layouts(p, p.limit, p.p.tp != p.c.tp and not p.replicates(p.p.tp))


def _compares_kernel_blocks(p: Pair) -> bool:
    """Reports whether the block sizes differ, and are those that NIXL compares."""
    return differ(*p.block_sizes) and not (p.hybrid and max(p.block_sizes) > _MAX_KERNEL_BLOCK)


def _nixl_views(p: Pair) -> None:
    """Makes what is left of a consumer's checks once it pairs views, which serve any TP sizes."""
    if _compares_kernel_blocks(p):
        if p.block_sizes[1] % p.block_sizes[0]:
            p.limit("kv_mismatch", p.blocks, "nixl needs the consumer's to be a multiple of the producer's")
        elif p.layout_names[1] in _SCATTERED_BLOCKS and p.several_heads(p.c.tp):
            p.limit("kv_mismatch", p.blocks, f"nixl needs them equal for the layout {p.layout_names[1]}")
    if differ(*p.layout_names) and p.checks_layout_names and not p.permutes:
        p.limit("kv_mismatch", p.layouts, "nixl needs them equal")


def _nixl_heads(p: Pair, remote: str) -> None:
    """With _nixl_blocks, checks what a worker without layer views asks of the side that it reads from or writes to."""
    verb, theirs, ours = ("read from", p.p.tp, p.c.tp) if remote == "producer" else ("write to", p.c.tp, p.p.tp)
    if theirs > ours and p.replicates(theirs) and not p.hybrid:
        rule = f"{p.name} cannot {verb} a larger TP size that exceeds model.kv_heads ({p.heads})"
        p.limit("replicated_heads", p.tp, rule)


def _nixl_blocks(p: Pair, remote: str) -> None:
    local = "consumer" if remote == "producer" else "producer"
    tp = {"producer": p.p.tp, "consumer": p.c.tp}
    block = {"producer": p.block_sizes[0], "consumer": p.block_sizes[1]}
    if not _compares_kernel_blocks(p):
        return
    if block[local] % block[remote]:
        p.limit("kv_mismatch", p.blocks, f"{p.name} needs the {local}'s to be a multiple of the {remote}'s")
    elif tp[remote] > tp[local] and not p.mla and (not p.hybrid or p.several_heads(tp[local])):
        p.limit("kv_mismatch", p.blocks, f"{p.name} needs them equal when the {remote} has the larger TP size")


def _nixl_push(p: Pair) -> None:
    _check_single_consumer_stage(p)
    if differ(*p.block_sizes):
        _pushed_blocks(p)
    if p.both_have("layer_views"):
        _pushed_views(p)
        return
    if p.p.dcp > 1 or p.c.dcp > 1:
        p.limit("dcp_mismatch", p.dcp, "nixl-push needs 1 on both")
    if p.hybrid and p.p.pp > 1:
        p.limit("pp_mismatch", p.pp, "nixl-push needs 1 on the producer of a hybrid model")
    _nixl_heads(p, "consumer")
    _check_layouts(p, p.limit, p.p.tp != p.c.tp and not p.replicates(p.c.tp))


def _pushed_blocks(p: Pair) -> None:
    version, before = p.versions["producer"], len(p.findings)
    if p.has("producer", "pushes_equal_blocks") and version.known:
        p.limit("kv_mismatch", p.blocks, "nixl-push needs them equal")
        return
    _nixl_blocks(p, "consumer")
    if len(p.findings) == before and version.vague:
        p.doubt("kv_mismatch", p.blocks, "nixl-push needs them equal in all but its first releases")


def _pushed_views(p: Pair) -> None:
    if p.p.dcp != p.c.dcp:
        p.limit("dcp_mismatch", p.dcp, "nixl-push needs them equal")
    elif p.p.pcp > 1 and p.p.dcp > 1 and (p.p.tp > 1 or p.p.dcp != p.p.pcp):
        rule = f"a producer with PCP and DCP needs tp 1 and dcp equal to pcp, not tp {p.p.tp} and pcp {p.p.pcp}"
        p.limit("dcp_mismatch", p.dcp, rule)
    else:
        _equal_dcp(p)
    if p.p.pp > 1 and not p.mla:
        if p.layout_names[0] in _PACKED_LAYERS and not p.hybrid:
            rule = f"from pp {p.p.pp}, nixl-push needs MLA or each layer apart, as in HND (LBHNC)"
            p.limit("kv_mismatch", p.layouts, rule)
        elif p.hybrid and p.c.tp > p.p.tp:
            rule = "nixl-push needs 1 on the producer of a hybrid model when the consumer has the larger TP size"
            p.limit("pp_mismatch", p.pp, rule)
    if differ(*p.layout_names):
        p.limit("kv_mismatch", p.layouts, "nixl-push needs them equal")


def _mooncake_copy(p: Pair) -> bool:
    """Checks the rules that FlagCX shares, and returns whether the older copy plan would misplace a head."""
    if p.p.pcp > 1:
        p.unknown("unsupported", p.pcp, f"{p.name} does not tell PCP ranks apart")
    if p.p.dcp != p.c.dcp:
        p.fail("dcp_mismatch", p.dcp, f"{p.name} needs them equal")
    elif p.p.dcp > 1 and p.p.tp != p.c.tp:
        p.unknown("unsupported", p.tp, f"{p.name} ignores DCP, so with dcp {p.p.dcp} they must be equal")
    _check_equal_blocks(p)
    if not p.mla and differ(*p.layout_names) and not p.orders_differ:
        # Nothing compares the names, and a block's bytes may be in the same order.
        p.unknown("unsupported", p.layouts, f"{p.name} has a known rule only for equal ones")
    else:
        _check_layouts(p, p.fail, p.p.tp != p.c.tp and p.several_heads(min(p.p.tp, p.c.tp)))
    if p.hybrid:
        # A hybrid gets the older copy plan in every release, and its state is split even where its heads are not.
        if p.p.tp != p.c.tp and (p.mla or p.replicates(max(p.p.tp, p.c.tp))):
            rule = f"{p.name} needs them equal for a hybrid model whose KV heads are replicated"
            p.fail("replicated_heads", p.tp, rule)
        return False
    return p.c.tp < p.heads if p.replicates(p.p.tp) else p.replicates(p.c.tp)


def _mooncake(p: Pair) -> None:
    pushes = p.name == "mooncake"  # The pull connector came after both changes.
    if _mooncake_copy(p) and pushes and not p.both_have("replicated_heads"):
        rule = (
            f"only one side exceeds model.kv_heads ({p.heads}), "
            "which needs the feature replicated_heads on both engines"
        )
        p.fail("replicated_heads", p.tp, rule)
    if pushes and p.c.pp not in (1, p.p.pp) and not p.both_have("unequal_pp"):
        rule = "the consumer must have 1 or the producer's unless both engines have the feature unequal_pp"
        p.fail("pp_mismatch", p.pp, rule)
    if not p.layerwise:
        _check_same_split(p)
    _absent_transfer_mode(p)
    _mooncake_draft(p)


def _absent_transfer_mode(p: Pair) -> None:
    """Checks a layerwise engine whose peer gives no mode, and so probably has the default."""
    a, b = p.producer.kv.transfer_mode, p.consumer.kv.transfer_mode
    if p.layerwise and not (a and b):
        report = p.doubt if p.has("producer" if b else "consumer", "transfer_modes") else p.fail
        rule = "mooncake's handshake needs them equal, and the default is request"
        report("kv_mismatch", Subject("kv.transfer_mode", a, b), rule)


def _mooncake_draft(p: Pair) -> None:
    a, b = p.producer.kv.draft, p.consumer.kv.draft
    if not differ(a.lower(), b.lower()):
        return
    writes, reads = (draft.lower() in ("dflash", "dspark") for draft in (a, b))
    drafts = Subject("kv.draft", a, b)
    if reads and not writes and p.both_have("checks_draft_context"):
        p.limit("kv_mismatch", drafts, "the consumer reads draft KV that the producer does not write")
    elif has_draft(p.producer):
        p.doubt("kv_mismatch", drafts, f"{p.name} refuses a layer of the producer's draft that the consumer lacks")


def _flagcx(p: Pair) -> None:
    if _mooncake_copy(p):
        rule = f"only one side exceeds model.kv_heads ({p.heads}), so flagcx would misplace heads"
        p.fail("replicated_heads", p.tp, rule)
    if p.p.pp > 1 or p.c.pp > 1:
        p.fail("pp_mismatch", p.pp, "flagcx needs 1 on both")


def _has_pcp_replicas(p: Pair) -> bool:
    return p.name == "ascend" and p.both_have("pcp_replicas")


def _only_consumer_has_dcp(p: Pair) -> bool:
    """Reports whether each consumer worker picks its own blocks out of a whole copy."""
    return p.p.dcp == 1 and p.c.dcp > 1 and _has_pcp_replicas(p)


def _shards(p: Pair) -> int:
    return p.p.dcp if _has_pcp_replicas(p) else p.p.pcp * p.p.dcp


def _copies(p: Pair) -> tuple[int, int]:
    """Returns each side's copies of the cache in an Ascend stage, or 0 if DCP does not fit the ranks of a head."""

    def count(tp: int, pcp: int, dcp: int) -> int:
        sharing = pcp * (tp // p.heads if p.heads and tp % p.heads == 0 else 1)
        return 0 if sharing % dcp else sharing // dcp

    return (
        count(p.p.tp, p.p.pcp if _has_pcp_replicas(p) else 1, p.p.dcp),
        count(p.c.tp, 1, 1 if _only_consumer_has_dcp(p) else p.c.dcp),
    )


def _ascend_tp(p: Pair) -> None:
    if p.p.tp < p.c.tp and either_divides(p.p.tp, p.c.tp):
        p.limit("tp_not_divisible", p.tp, f"{p.name} needs the producer's to be a multiple of the consumer's")


def _ascend_grids(p: Pair) -> bool:
    """Checks the Ascend connectors that take DCP, and returns whether the TP and DCP sizes fit each other."""
    _ascend_tp(p)
    if _has_pcp_replicas(p):
        if not either_divides(p.p.dcp, p.c.dcp):
            p.limit("dcp_mismatch", p.dcp, "one must divide the other")
    elif _shards(p) % p.c.dcp:
        p.limit(
            "dcp_mismatch",
            p.dcp,
            f"{p.name} needs the producer's, times its pcp of {p.p.pcp}, to be a multiple of the consumer's",
        )
    if not all(_copies(p)):
        rule = (
            f"{p.name} needs each to divide the number of TP ranks that share a KV head, by model.kv_heads or model.mla"
        )
        p.unknown("unsupported", p.dcp, rule)
        return False
    return p.p.tp % p.c.tp == 0


def _ascend(p: Pair) -> None:
    _ascend_grids(p)
    if _only_consumer_has_dcp(p) and not p.mla:
        p.limit("dcp_mismatch", p.dcp, "ascend needs model.mla to be true for DCP on the consumer alone")
    _check_single_consumer_stage(p)
    if p.p.pp > 1 and p.p.pcp > 1:
        p.limit("pp_mismatch", p.pp, f"ascend needs 1 on a producer with pcp {p.p.pcp} and dcp {p.p.dcp}")
    elif p.p.pp > 1 and p.p.dcp > 1:
        p.unknown("unsupported", p.pp, f"ascend has no known rule for stages on a producer with dcp {p.p.dcp}")
    if differ(*p.block_sizes):
        _ascend_blocks(p)


def _ascend_blocks(p: Pair) -> None:
    (sent, received), shards = p.block_sizes, _shards(p)
    if not either_divides(sent, received) and shards == 1 and p.c.dcp == 1:
        # Without shards it copies the attention kernel's smaller blocks, whose size no spec gives.
        p.unknown("unsupported", p.blocks, "ascend has a known rule only where one divides the other")
    elif not either_divides(sent, received):
        p.limit("kv_mismatch", p.blocks, "ascend needs one to divide the other")
    elif p.c.dcp == 1:
        pass
    elif _only_consumer_has_dcp(p):
        p.limit("kv_mismatch", p.blocks, "ascend needs them equal with DCP on the consumer alone")
    elif received % sent or shards % (received // sent * p.c.dcp):
        p.limit(
            "kv_mismatch",
            p.blocks,
            "with DCP, ascend needs the consumer's to be the larger, "
            f"by a factor that divides the ratio of the shard counts ({shards} to {p.c.dcp})",
        )


def _ascend_layerwise(p: Pair) -> None:
    sent, received = _copies(p)
    if _ascend_grids(p) and sent % received:
        rule = (
            f"ascend-layerwise needs the producer's copies of the cache ({sent}) "
            f"to be a multiple of the consumer's ({received})"
        )
        # Upstream asserts only that each of the consumer's gets one.
        report, code = (p.limit, "dcp_mismatch") if sent < received else (p.unknown, "unsupported")
        report(code, p.dcp, rule)
    if p.p.pp > 1 or p.c.pp > 1:
        p.unknown("unsupported", p.pp, "ascend-layerwise has no known rule for stages")
    if differ(*p.block_sizes):
        if p.block_sizes[1] % p.block_sizes[0]:
            p.limit("kv_mismatch", p.blocks, "ascend-layerwise needs the consumer's to be a multiple of the producer's")
        elif p.p.pcp * p.p.dcp * p.c.dcp > 1:
            p.limit("kv_mismatch", p.blocks, "ascend-layerwise needs them equal with PCP or DCP")


def _ascend_hybrid(p: Pair) -> None:
    _ascend_tp(p)
    if p.hybrid and p.p.tp > p.c.tp:
        p.limit("tp_not_divisible", p.tp, "ascend-hybrid needs them equal for a hybrid model")
    if p.p.dcp > 1 or p.c.dcp > 1:
        p.limit("dcp_mismatch", p.dcp, "ascend-hybrid needs 1 on both")
    _check_single_consumer_stage(p)
    if p.p.pp > 1 and p.p.pcp > 1:
        p.limit("pp_mismatch", p.pp, f"ascend-hybrid needs 1 on a producer with pcp {p.p.pcp}")
    _check_equal_blocks(p)


def _sglang(p: Pair) -> None:
    _check_equal_blocks(p)
    if differ(*p.layout_names):
        p.fail("kv_mismatch", p.layouts, "sglang needs them equal")
    if p.c.pp not in (1, p.p.pp):
        p.limit("pp_mismatch", p.pp, "sglang needs the consumer to have 1 or the producer's")
    _check_same_split(p)

    sharded = "kv_sharding" in p.producer.features
    if p.p.dcp > 1 and p.p.dcp != p.c.dcp:
        p.fail("dcp_mismatch", p.dcp, "sglang needs the producer to have 1 or the consumer's")
    elif p.p.dcp > 1 and p.p.tp != p.c.tp:
        rule = f"sglang joins only equal DCP ranks, so with dcp {p.p.dcp} they must be equal"
        p.fail("dcp_mismatch", p.tp, rule)
    if p.c.dcp > 1 and (not p.mla or p.p.pcp > 1 or sharded):
        p.limit(
            "dcp_mismatch",
            p.dcp,
            "sglang's DCP needs model.mla to be true, and a producer with neither PCP nor kv_sharding",
        )

    if p.p.pcp == 1:
        if sharded and (p.mla or p.has("consumer", "kv_sharding_any_model")) and p.p.tp != p.c.tp:
            p.limit("tp_not_divisible", p.tp, "sglang needs them equal with kv_sharding")
    elif "layer_split" in p.producer.features:
        if p.p.pp > 1 or sharded:
            rule = "sglang has no known rule for layer_split with stages or with kv_sharding"
            p.unknown("unsupported", p.pcp, rule)
    elif sharded or (p.hybrid and p.mla):
        pass  # Every CP rank sends, whatever the features say.
    elif ("all_cp_ranks" in p.producer.features) != ("all_cp_ranks" in p.consumer.features):
        p.unknown("unsupported", p.pcp, "the feature all_cp_ranks must be on both engines or on neither")


RULES: dict[str, Callable[[Pair], None]] = {
    "generic": _generic,
    "nixl": _nixl,
    "nixl-push": _nixl_push,
    "mooncake": _mooncake,
    "mooncake-pull": _mooncake,
    "flagcx": _flagcx,
    "ascend": _ascend,
    "ascend-layerwise": _ascend_layerwise,
    "ascend-hybrid": _ascend_hybrid,
    "sglang": _sglang,
}
