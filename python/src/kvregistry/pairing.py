"""Whether two engines can pair. It mirrors the Go package plan, and shared vectors keep the two identical."""

from collections.abc import Callable

from ._handshake import canonical_dtype, check_settings, skips_hash
from ._pair import Pair, differ, either_divides, layer_count
from .engine import Mismatch, Spec

_EQUAL = "they must be equal"
_PACKED_LAYERS = ("BLHNC", "BLNHC", "BHLNC")
# NIXL compares the attention kernel's block sizes. vLLM enlarges a hybrid's blocks beyond the largest of those.
_MAX_KERNEL_BLOCK = 256


def mismatches(producer: Spec, consumer: Spec) -> tuple[Mismatch, ...]:
    """Returns every reason why two engines cannot pair; none if they can."""
    return _check(Pair(producer, consumer))


def failures(producer: Spec, consumer: Spec) -> tuple[Mismatch, ...]:
    """Returns the mismatches for which a transfer is known to fail. Only they should keep an engine out of routing.

    It leaves out "unsupported", and what a value that the specs do not give could lift.
    """
    p = Pair(producer, consumer)
    found = _failures(p)
    return found if found and all(_failures(guess) for guess in p.guesses()) else ()


def _failures(p: Pair) -> tuple[Mismatch, ...]:
    p.only_known = True
    return tuple(reason for reason in _check(p) if reason.code != "unsupported")


def _check(p: Pair) -> tuple[Mismatch, ...]:
    producer, consumer = p.producer, p.consumer
    if producer.role not in ("prefill", "both") or consumer.role not in ("decode", "both"):
        rule = "the producer must be prefill or both, and the consumer decode or both"
        p.refuse("role_mismatch", "role", producer.role, consumer.role, rule)
    other = consumer.connector or "generic"
    # Generic is the default, so an engine that has it may run any connector.
    if p.name != other and not (p.only_known and "generic" in (p.name, other)):
        p.refuse("connector_mismatch", "connector", p.name, other, _EQUAL)
    _model(p)
    _cache(p)
    _sizes(p)
    if p.name == other:
        check_settings(p)
        _RULES.get(p.name, _unknown)(p)
    return tuple(p.reasons)


def _model(p: Pair) -> None:
    a, b = p.producer.model, p.consumer.model
    for field, x, y, wrong in (
        ("name", a.name, b.name, a.name != b.name),
        ("revision", a.revision, b.revision, a.revision != b.revision),
        ("layers", layer_count(p.producer), layer_count(p.consumer), False),
        ("kv_heads", a.kv_heads, b.kv_heads, False),
        ("mla", a.mla, b.mla, {a.mla, b.mla} == {True, False}),
        ("hybrid", a.hybrid, b.hybrid, {a.hybrid, b.hybrid} == {True, False}),
    ):
        if wrong or differ(x, y):
            p.refuse("model_mismatch", f"model.{field}", x, y, _EQUAL)


def _cache(p: Pair) -> None:
    a, b = p.producer.kv, p.consumer.kv
    if differ(canonical_dtype(a.dtype), canonical_dtype(b.dtype)):
        p.refuse("kv_mismatch", "kv.dtype", a.dtype, b.dtype, _EQUAL)
    if differ(a.hash, b.hash) and not skips_hash(p):
        p.refuse("kv_mismatch", "kv.hash", a.hash, b.hash, _EQUAL)
    if differ(a.fabric, b.fabric):
        p.refuse("kv_mismatch", "kv.fabric", a.fabric, b.fabric, _EQUAL)


def _sizes(p: Pair) -> None:
    any_copy = p.mla and p.p.tp > p.c.tp and p.name in ("ascend", "ascend-layerwise")
    if any_copy and not either_divides(p.p.tp, p.c.tp):
        rule = f"{p.name} may take any copy of an MLA cache, but has a known rule only where one divides the other"
        p.refuse_size("unsupported", "tp", rule)
    elif not either_divides(p.p.tp, p.c.tp):
        p.refuse_size("tp_not_divisible", "tp", "one must divide the other")
    elif p.p.tp != p.c.tp and p.heads and not (either_divides(p.heads, p.p.tp) and either_divides(p.heads, p.c.tp)):
        p.refuse_size("unsupported", "tp", f"each must divide model.kv_heads ({p.heads}) or be a multiple of it")
    if p.c.pcp > 1 and p.name in ("mooncake", "flagcx"):
        p.refuse_size("unsupported", "pcp", f"{p.name} has no known rule for a consumer with PCP")
    elif p.c.pcp > 1:
        p.refuse_size("consumer_pcp", "pcp", "a consumer must have 1")
    if not p.layers and not p.only_known and p.p.pp != p.c.pp and min(p.p.pp, p.c.pp) > 1:
        p.refuse_size("pp_mismatch", "pp", "give model.layers, which decides the stages that overlap")
    elif p.layers and max(p.p.pp, p.c.pp) > max(p.layers, layer_count(p.consumer)):
        p.refuse_size("pp_mismatch", "pp", f"neither may exceed model.layers ({p.layers})")


def _unknown(p: Pair) -> None:
    p.refuse("unsupported", "connector", p.name, p.name, "this version does not know its rules")


def _refuse_dcp(p: Pair, rule: str) -> None:
    p.refuse_size("dcp_mismatch", "dcp", rule)


def _generic(p: Pair) -> None:
    if p.both_have("unequal_dcp"):
        _unequal_dcp(p)
    elif p.p.dcp != p.c.dcp:
        _refuse_dcp(p, "they must be equal unless both engines list the feature unequal_dcp")
    elif p.p.dcp <= p.p.pcp or p.c.tp == p.p.tp * p.p.pcp or not p.heads:
        pass  # Each consumer worker finds its shard among its TP-mapped workers, or nothing is known of the heads.
    elif p.p.tp % p.heads or p.p.tp // p.heads * p.p.pcp % p.p.dcp:
        _refuse_dcp(
            p,
            f"the producer's DCP groups span several of the {p.heads} KV heads, so tp {p.p.tp} cannot feed tp {p.c.tp}",
        )
    if differ(*p.blocks) and (p.p.dcp > 1 or p.c.dcp > 1):
        p.refuse_blocks("DCP deals out whole blocks, so they must be equal")


def _unequal_dcp(p: Pair) -> None:
    tp, pcp, dcp = p.p.tp, p.p.pcp, p.p.dcp
    if dcp == 1 and p.c.dcp == 1:
        return
    if not p.mla:
        _refuse_dcp(p, "with unequal_dcp, DCP needs model.mla to be true")
    if pcp > 1 and dcp == 1:
        _refuse_dcp(p, f"a producer that replicates its cache over pcp {pcp} cannot feed a DCP consumer")
    elif pcp > 1 and (tp > 1 or dcp != pcp):
        _refuse_dcp(
            p,
            f"with unequal_dcp, a producer with PCP and DCP needs tp 1 and dcp equal to pcp, not tp {tp} and pcp {pcp}",
        )
    elif dcp not in (1, tp * pcp) or p.c.dcp not in (1, p.c.tp):
        _refuse_dcp(p, f"with unequal_dcp, each must be 1 or its engine's whole TP size ({tp * pcp} and {p.c.tp})")
    elif not either_divides(dcp, p.c.dcp):
        _refuse_dcp(p, "one must divide the other")
    elif p.hybrid and dcp != p.c.dcp:
        _refuse_dcp(p, "they must be equal for a hybrid model")
    if tp == 1 and dcp > 1 and not either_divides(pcp, p.c.tp):
        detail = (
            f"parallel.pcp is {pcp} on the producer, where it counts as the TP size, "
            f"and parallel.tp is {p.c.tp} on the consumer: one must divide the other"
        )
        p.reasons.append(Mismatch("tp_not_divisible", detail))


def _nixl(p: Pair) -> None:
    _generic(p)
    p.check_single_consumer_stage()
    if p.p.pp > 1:
        if p.hybrid:
            p.refuse_size("pp_mismatch", "pp", "nixl needs 1 on the producer of a hybrid model")
        elif not p.both_have("pipeline_pull"):
            rule = "nixl needs 1 on the producer unless both engines list the feature pipeline_pull"
            p.refuse_size("pp_mismatch", "pp", rule)
        elif p.p.dcp > 1 or p.c.dcp > 1:
            p.refuse_size("pp_mismatch", "pp", "nixl needs 1 on the producer with DCP")
        elif any(layout in _PACKED_LAYERS for layout in p.layouts):
            p.refuse_layouts(f"from pp {p.p.pp}, nixl needs each layer apart, as in HND (LBHNC)")
    _nixl_remote(p, "producer")
    if "permute_local_kv" not in p.consumer.features or p.layouts != ("LBHNC", "LBNHC"):
        p.check_layouts(p.p.tp != p.c.tp and not p.replicates(p.p.tp))


def _nixl_push(p: Pair) -> None:
    if p.p.dcp > 1 or p.c.dcp > 1:
        _refuse_dcp(p, "nixl-push needs 1 on both")
    p.check_single_consumer_stage()
    if p.hybrid and p.p.pp > 1:
        p.refuse_size("pp_mismatch", "pp", "nixl-push needs 1 on the producer of a hybrid model")
    _nixl_remote(p, "consumer")
    p.check_layouts(p.p.tp != p.c.tp and not p.replicates(p.c.tp))


def _nixl_remote(p: Pair, remote: str) -> None:
    """Makes the checks that a NIXL worker makes on the side that it reads from or writes to."""
    local, verb = ("consumer", "read from") if remote == "producer" else ("producer", "write to")
    tp = {"producer": p.p.tp, "consumer": p.c.tp}
    block = {"producer": p.blocks[0], "consumer": p.blocks[1]}
    if tp[remote] > tp[local] and p.replicates(tp[remote]) and not p.hybrid:
        rule = f"{p.name} cannot {verb} a larger TP size that exceeds model.kv_heads ({p.heads})"
        p.refuse_size("replicated_heads", "tp", rule)
    if differ(*p.blocks) and not (p.hybrid and max(p.blocks) > _MAX_KERNEL_BLOCK):
        if block[local] % block[remote]:
            p.refuse_blocks(f"{p.name} needs the {local}'s to be a multiple of the {remote}'s")
        elif tp[remote] > tp[local] and not p.mla and not (p.hybrid and 0 < p.heads <= tp[local]):
            p.refuse_blocks(f"{p.name} needs them equal when the {remote} has the larger TP size")


def _mooncake_copy(p: Pair) -> bool:
    """Checks the rules that FlagCX shares, and returns whether the older copy plan would misplace a head."""
    if p.p.pcp > 1:
        p.refuse_size("unsupported", "pcp", f"{p.name} does not tell PCP ranks apart")
    if p.p.dcp != p.c.dcp:
        _refuse_dcp(p, f"{p.name} needs them equal")
    elif p.p.dcp > 1 and p.p.tp != p.c.tp:
        p.refuse_size("unsupported", "tp", f"{p.name} ignores DCP, so with dcp {p.p.dcp} they must be equal")
    p.check_equal_blocks()
    several_heads = not p.heads or min(p.p.tp, p.c.tp) < p.heads
    if not p.mla and differ(*p.layouts) and (p.interleaved[0] == p.interleaved[1] or not several_heads):
        # Nothing compares the names, and a block's bytes may be in the same order.
        rule = f"{p.name} has a known rule only for equal ones"
        p.refuse("unsupported", "kv.layout", p.producer.kv.layout, p.consumer.kv.layout, rule)
    else:
        p.check_layouts(p.p.tp != p.c.tp and several_heads)
    if p.hybrid:
        # A hybrid gets the older copy plan in every release, and its state is split even where its heads are not.
        if p.p.tp != p.c.tp and (p.mla or p.replicates(max(p.p.tp, p.c.tp))):
            rule = f"{p.name} needs them equal for a hybrid model whose KV heads are replicated"
            p.refuse_size("replicated_heads", "tp", rule)
        return False
    return p.c.tp < p.heads if p.replicates(p.p.tp) else p.replicates(p.c.tp)


def _mooncake(p: Pair) -> None:
    if _mooncake_copy(p) and not p.both_have("replicated_heads"):
        rule = (
            f"only one side exceeds model.kv_heads ({p.heads}), "
            "which needs the feature replicated_heads on both engines"
        )
        p.refuse_size("replicated_heads", "tp", rule)
    if p.c.pp not in (1, p.p.pp) and not p.both_have("unequal_pp"):
        rule = "the consumer must have 1 or the producer's unless both engines list the feature unequal_pp"
        p.refuse_size("pp_mismatch", "pp", rule)
    p.check_same_split()


def _flagcx(p: Pair) -> None:
    if _mooncake_copy(p):
        rule = f"only one side exceeds model.kv_heads ({p.heads}), so flagcx would misplace heads"
        p.refuse_size("replicated_heads", "tp", rule)
    if p.p.pp > 1 or p.c.pp > 1:
        p.refuse_size("pp_mismatch", "pp", "flagcx needs 1 on both")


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


def _ascend_grids(p: Pair) -> bool:
    """Checks the rules of both Ascend connectors, and returns whether the TP and DCP sizes fit each other."""
    if p.p.tp < p.c.tp and either_divides(p.p.tp, p.c.tp):
        p.refuse_size("tp_not_divisible", "tp", f"{p.name} needs the producer's to be a multiple of the consumer's")
    if _has_pcp_replicas(p):
        if not either_divides(p.p.dcp, p.c.dcp):
            _refuse_dcp(p, "one must divide the other")
    elif _shards(p) % p.c.dcp:
        _refuse_dcp(p, f"{p.name} needs the producer's, times its pcp of {p.p.pcp}, to be a multiple of the consumer's")
    if not all(_copies(p)):
        rule = (
            f"{p.name} needs each to divide the number of TP ranks that share a KV head, by model.kv_heads or model.mla"
        )
        p.refuse_size("unsupported", "dcp", rule)
        return False
    return p.p.tp % p.c.tp == 0


def _ascend(p: Pair) -> None:
    _ascend_grids(p)
    if _only_consumer_has_dcp(p) and not p.mla:
        _refuse_dcp(p, "ascend needs model.mla to be true for DCP on the consumer alone")
    p.check_single_consumer_stage()
    if p.p.pp > 1 and p.p.pcp > 1:
        p.refuse_size("pp_mismatch", "pp", f"ascend needs 1 on a producer with pcp {p.p.pcp} and dcp {p.p.dcp}")
    elif p.p.pp > 1 and p.p.dcp > 1:
        p.refuse_size("unsupported", "pp", f"ascend has no known rule for stages on a producer with dcp {p.p.dcp}")
    if differ(*p.blocks):
        _ascend_blocks(p)


def _ascend_blocks(p: Pair) -> None:
    (sent, received), shards = p.blocks, _shards(p)
    if not either_divides(sent, received) and shards == 1 and p.c.dcp == 1:
        # Without shards it copies the attention kernel's smaller blocks, whose size no spec gives.
        p.refuse("unsupported", "kv.block_size", *p.blocks, "ascend has a known rule only where one divides the other")
    elif not either_divides(sent, received):
        p.refuse_blocks("ascend needs one to divide the other")
    elif p.c.dcp == 1:
        pass
    elif _only_consumer_has_dcp(p):
        p.refuse_blocks("ascend needs them equal with DCP on the consumer alone")
    elif received % sent or shards % (received // sent * p.c.dcp):
        p.refuse_blocks(
            "with DCP, ascend needs the consumer's to be the larger, "
            f"by a factor that divides the ratio of the shard counts ({shards} to {p.c.dcp})"
        )


def _ascend_layerwise(p: Pair) -> None:
    sent, received = _copies(p)
    if _ascend_grids(p) and sent % received:
        rule = (
            f"ascend-layerwise needs the producer's copies of the cache ({sent}) "
            f"to be a multiple of the consumer's ({received})"
        )
        # Upstream asserts only that each of the consumer's gets one.
        p.refuse_size("dcp_mismatch" if sent < received else "unsupported", "dcp", rule)
    if p.p.pp > 1 or p.c.pp > 1:
        p.refuse_size("unsupported", "pp", "ascend-layerwise has no known rule for stages")
    if differ(*p.blocks):
        if p.blocks[1] % p.blocks[0]:
            p.refuse_blocks("ascend-layerwise needs the consumer's to be a multiple of the producer's")
        elif p.p.pcp * p.p.dcp * p.c.dcp > 1:
            p.refuse_blocks("ascend-layerwise needs them equal with PCP or DCP")


def _sglang(p: Pair) -> None:
    p.check_equal_blocks()
    if differ(*p.layouts):
        p.refuse_layouts("sglang needs them equal")
    if p.c.pp not in (1, p.p.pp):
        p.refuse_size("pp_mismatch", "pp", "sglang needs the consumer to have 1 or the producer's")
    p.check_same_split()

    sharded = "kv_sharding" in p.producer.features
    if p.p.dcp > 1 and p.p.dcp != p.c.dcp:
        _refuse_dcp(p, "sglang needs the producer to have 1 or the consumer's")
    elif p.p.dcp > 1 and p.p.tp != p.c.tp:
        rule = f"sglang joins only equal DCP ranks, so with dcp {p.p.dcp} they must be equal"
        p.refuse_size("dcp_mismatch", "tp", rule)
    if p.c.dcp > 1 and (not p.mla or p.p.pcp > 1 or sharded):
        _refuse_dcp(p, "sglang's DCP needs model.mla to be true, and a producer with neither PCP nor kv_sharding")

    if p.p.pcp == 1:
        if sharded and (p.mla or "kv_sharding_any_model" in p.consumer.features) and p.p.tp != p.c.tp:
            p.refuse_size("tp_not_divisible", "tp", "sglang needs them equal with kv_sharding")
    elif "layer_split" in p.producer.features:
        if p.p.pp > 1 or sharded:
            rule = "sglang has no known rule for layer_split with stages or with kv_sharding"
            p.refuse_size("unsupported", "pcp", rule)
    elif sharded or (p.hybrid and p.mla):
        pass  # Every CP rank sends, whatever the features say.
    elif ("all_cp_ranks" in p.producer.features) != ("all_cp_ranks" in p.consumer.features):
        p.refuse_size("unsupported", "pcp", "the feature all_cp_ranks must be on both engines or on neither")


_RULES: dict[str, Callable[[Pair], None]] = {
    "generic": _generic,
    "nixl": _nixl,
    "nixl-push": _nixl_push,
    "mooncake": _mooncake,
    "flagcx": _flagcx,
    "ascend": _ascend,
    "ascend-layerwise": _ascend_layerwise,
    "sglang": _sglang,
}
