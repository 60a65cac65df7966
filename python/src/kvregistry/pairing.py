"""Whether two engines can pair. It mirrors the Go package plan, and shared vectors keep the two identical."""

from collections.abc import Callable

from ._pair import Pair, differ, either_divides, layer_count
from .engine import Mismatch, Parallel, Spec

_EQUAL = "they must be equal"
_PACKED_LAYERS = ("BLHNC", "BLNHC", "BHLNC")


def mismatches(producer: Spec, consumer: Spec) -> tuple[Mismatch, ...]:
    """Returns every reason why two engines cannot pair; none if they can."""
    return _check(Pair(producer, consumer))


def failures(producer: Spec, consumer: Spec) -> tuple[Mismatch, ...]:
    """Returns the mismatches for which a transfer is known to fail. Only they should keep an engine out of routing.

    It leaves out "unsupported", and what a value that neither side gives could lift.
    """
    p = Pair(producer, consumer)
    found = _failures(p)
    if found and not p.heads and producer.model.mla is None and consumer.model.mla is None:
        as_mla = Pair(producer, consumer)
        as_mla.mla, as_mla.heads = True, 1
        if not _failures(as_mla):
            return ()
    return found


def _failures(p: Pair) -> tuple[Mismatch, ...]:
    p.allow_unknown_layers = True
    return tuple(reason for reason in _check(p) if reason.code != "unsupported")


def _check(p: Pair) -> tuple[Mismatch, ...]:
    producer, consumer = p.producer, p.consumer
    if producer.role not in ("prefill", "both") or consumer.role not in ("decode", "both"):
        rule = "the producer must be prefill or both, and the consumer decode or both"
        p.refuse("role_mismatch", "role", producer.role, consumer.role, rule)
    other = consumer.connector or "generic"
    if p.name != other:
        p.refuse("connector_mismatch", "connector", p.name, other, _EQUAL)
    _model(p)
    _sizes(p)
    if p.name == other:
        _RULES.get(p.name, _unknown)(p)
    return tuple(p.reasons)


def _model(p: Pair) -> None:
    a, b = p.producer, p.consumer
    for code, field, x, y, wrong in (
        ("model_mismatch", "model.name", a.model.name, b.model.name, a.model.name != b.model.name),
        ("model_mismatch", "model.revision", a.model.revision, b.model.revision, a.model.revision != b.model.revision),
        ("model_mismatch", "model.layers", layer_count(a), layer_count(b), False),
        ("model_mismatch", "model.kv_heads", a.model.kv_heads, b.model.kv_heads, False),
        ("model_mismatch", "model.mla", a.model.mla, b.model.mla, {a.model.mla, b.model.mla} == {True, False}),
        ("kv_mismatch", "kv.dtype", a.kv.dtype, b.kv.dtype, False),
        ("kv_mismatch", "kv.hash", a.kv.hash, b.kv.hash, False),
        ("kv_mismatch", "kv.fabric", a.kv.fabric, b.kv.fabric, False),
    ):
        if wrong or differ(x, y):
            p.refuse(code, field, x, y, _EQUAL)


def _sizes(p: Pair) -> None:
    if not either_divides(p.p.tp, p.c.tp):
        p.refuse_size("tp_not_divisible", "tp", "one must divide the other")
    elif p.p.tp != p.c.tp and p.heads and not (either_divides(p.heads, p.p.tp) and either_divides(p.heads, p.c.tp)):
        p.refuse_size("unsupported", "tp", f"each must divide model.kv_heads ({p.heads}) or be a multiple of it")
    if p.c.pcp > 1:
        p.refuse_size("consumer_pcp", "pcp", "a consumer must have 1")
    if not p.layers and not p.allow_unknown_layers and p.p.pp != p.c.pp and min(p.p.pp, p.c.pp) > 1:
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
        if not p.both_have("pipeline_pull"):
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
    _nixl_remote(p, "consumer")
    p.check_layouts(p.p.tp != p.c.tp and not p.replicates(p.c.tp))


def _nixl_remote(p: Pair, remote: str) -> None:
    """Makes the checks that a NIXL worker makes on the side that it reads from or writes to."""
    local, verb = ("consumer", "read from") if remote == "producer" else ("producer", "write to")
    tp = {"producer": p.p.tp, "consumer": p.c.tp}
    block = {"producer": p.blocks[0], "consumer": p.blocks[1]}
    if tp[remote] > tp[local] and p.replicates(tp[remote]):
        rule = f"{p.name} cannot {verb} a larger TP size that exceeds model.kv_heads ({p.heads})"
        p.refuse_size("replicated_heads", "tp", rule)
    if differ(*p.blocks):
        if block[local] % block[remote]:
            p.refuse_blocks(f"{p.name} needs the {local}'s to be a multiple of the {remote}'s")
        elif tp[remote] > tp[local] and not p.mla:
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
    p.check_layouts(p.p.tp != p.c.tp and (not p.heads or min(p.p.tp, p.c.tp) < p.heads))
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
    p.check_single_stages()


def _copies(sizes: Parallel, heads: int) -> int:
    """Returns the copies of the cache in an Ascend stage, or 0 if DCP does not fit the ranks that share a head."""
    sharing = sizes.tp // heads if heads and sizes.tp % heads == 0 else 1
    return 0 if sharing % sizes.dcp else sharing // sizes.dcp


def _ascend_grids(p: Pair) -> bool:
    """Checks the rules of both Ascend connectors, and returns whether the TP and DCP sizes fit each other."""
    if p.p.tp < p.c.tp and either_divides(p.p.tp, p.c.tp):
        p.refuse_size("tp_not_divisible", "tp", f"{p.name} needs the producer's to be a multiple of the consumer's")
    if p.p.pcp * p.p.dcp % p.c.dcp:
        _refuse_dcp(p, f"{p.name} needs the producer's, times its pcp of {p.p.pcp}, to be a multiple of the consumer's")
    if not _copies(p.p, p.heads) or not _copies(p.c, p.heads):
        rule = (
            f"{p.name} needs each to divide the number of TP ranks that share a KV head, by model.kv_heads or model.mla"
        )
        p.refuse_size("unsupported", "dcp", rule)
        return False
    return p.p.tp % p.c.tp == 0


def _ascend(p: Pair) -> None:
    _ascend_grids(p)
    p.check_single_consumer_stage()
    shards = p.p.pcp * p.p.dcp
    if p.p.pp > 1 and shards > 1:
        p.refuse_size("pp_mismatch", "pp", f"ascend needs 1 on a producer with pcp {p.p.pcp} and dcp {p.p.dcp}")
    if differ(*p.blocks):
        sent, received = p.blocks
        if not either_divides(sent, received):
            p.refuse_blocks("ascend needs one to divide the other")
        elif p.c.dcp > 1 and (received % sent or shards % (received // sent * p.c.dcp)):
            p.refuse_blocks(
                "with DCP, ascend needs the consumer's to be the larger, "
                f"by a factor that divides the ratio of the shard counts ({shards} to {p.c.dcp})"
            )


def _ascend_layerwise(p: Pair) -> None:
    sent, received = _copies(p.p, p.heads), _copies(p.c, p.heads)
    if _ascend_grids(p) and sent % received:
        rule = (
            f"ascend-layerwise needs the producer's copies of the cache ({sent}) "
            f"to be a multiple of the consumer's ({received})"
        )
        p.refuse_size("unsupported", "dcp", rule)
    p.check_single_stages()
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
        if sharded and p.mla and p.p.tp != p.c.tp:
            p.refuse_size("unsupported", "tp", "sglang needs them equal with kv_sharding")
    elif "layer_split" in p.producer.features:
        p.refuse_size("unsupported", "pcp", "with layer_split the spec does not say which layers each CP rank holds")
    elif not sharded and ("all_cp_ranks" in p.producer.features) != ("all_cp_ranks" in p.consumer.features):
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
