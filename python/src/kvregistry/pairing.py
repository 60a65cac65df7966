"""Whether two engines can pair. It mirrors the Go package plan, and shared vectors keep the two identical."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ._connectors import RULES
from ._model import check_context_length, check_model, same_pin
from ._pair import Pair, Severity, connector_name, consumes, either_divides, has_draft, produces
from ._tables import FIELDS, Field, Subject, layer_count
from .engine import Mismatch, Spec

_EQUAL = "they must be equal"
_ASSUMPTIONS = (Pair.assume_mla, Pair.assume_hybrid, Pair.assume_newest)


@dataclass(frozen=True)
class Verdict:
    """What the rules say about a producer and a consumer. Only fails should refuse the pair."""

    fails: list[Mismatch]
    """The differences that are known to break a transfer."""
    doubts: list[Mismatch]
    """The differences that may break one."""
    unchecked: list[str]
    """The fields, such as "kv.block_size", that the rules need and a side did not give."""

    @property
    def outcome(self) -> str:
        """One of "pairs", "doubtful" and "fails"."""
        if self.fails:
            return "fails"
        return "doubtful" if self.doubts else "pairs"


def verdict(producer: Spec, consumer: Spec) -> Verdict:
    """Returns the verdict on two specs."""
    p = judge(producer, consumer)
    return Verdict(p.fails, p.doubts, [field.name for field in FIELDS if _lacks(p, field)])


def failures(producer: Spec, consumer: Spec) -> tuple[Mismatch, ...]:
    """Returns the verdict's fails."""
    return tuple(judge(producer, consumer).fails)


def mismatches(producer: Spec, consumer: Spec) -> tuple[Mismatch, ...]:
    """Returns a plan's reasons: the verdict's fails, or else those of its doubts that leave the links unknown."""
    return tuple(judge(producer, consumer).reasons)


def judge(producer: Spec, consumer: Spec) -> Pair:
    """Applies the rules. A failure is only a doubt if some reading of what the specs leave open has no failure."""
    p = _check(Pair(producer, consumer))
    if p.fails and _passes_on_a_guess(producer, consumer):
        p.findings = [(mismatch, min(severity, Severity.UNLINKED)) for mismatch, severity in p.findings]
    return p


def _passes_on_a_guess(producer: Spec, consumer: Spec) -> bool:
    for count in range(1, len(_ASSUMPTIONS) + 1):
        for assumptions in itertools.combinations(_ASSUMPTIONS, count):
            guess = Pair(producer, consumer)
            if all(assume(guess) for assume in assumptions) and not _check(guess).fails:
                return True
    return False


def _check(p: Pair) -> Pair:
    if not produces(p.producer) or not consumes(p.consumer):
        rule = "the producer must be prefill or both, and the consumer decode or both"
        p.fail("role_mismatch", Subject("role", p.producer.role, p.consumer.role), rule)
    _check_connectors(p)
    check_model(p)
    _check_fields(p)
    _check_dtype_spelling(p)
    check_context_length(p)
    _check_sizes(p)
    if p.same_connector and p.name in RULES:
        RULES[p.name](p)
    return p


def _check_connectors(p: Pair) -> None:
    names = Subject("connector", connector_name(p.producer), connector_name(p.consumer))
    if p.same_connector:
        if p.name not in RULES:
            p.unknown("unsupported", names, "this version does not know its rules")
    elif "generic" in names:  # It is the default, so its engine may run any connector.
        p.unknown("connector_mismatch", names, _EQUAL)
    else:
        p.fail("connector_mismatch", names, _EQUAL)


def _check_fields(p: Pair) -> None:
    for field in filter(p.compares, FIELDS):
        values = field.difference(p.producer, p.consumer)
        if values:
            p.fail(field.code, values, f"{p.name}'s handshake needs them equal" if field.connectors else _EQUAL)


def _check_dtype_spelling(p: Pair) -> None:
    """Doubts two spellings that the engine's flag takes, as kv.dtype may be the text that it compares."""
    a, b = p.producer.kv, p.consumer.kv
    if not (p.uses_nixl or p.name == "sglang") or not p.compares_settings or a.dtype_setting or b.dtype_setting:
        return
    if {a.dtype, b.dtype} == ({"bf16", "bfloat16"} if p.name == "sglang" else {"fp8", "fp8_e4m3"}):
        rule = f"{p.name} compares --kv-cache-dtype as text, so spell it alike or give kv.dtype_setting"
        p.doubt("kv_mismatch", Subject("kv.dtype", a.dtype, b.dtype), rule)


def _check_sizes(p: Pair) -> None:
    divides = either_divides(p.p.tp, p.c.tp)
    if not divides and p.mla and p.p.tp > p.c.tp and p.uses_ascend:
        rule = f"{p.name} may take any copy of an MLA cache, but has a known rule only where one divides the other"
        p.unknown("unsupported", p.tp, rule)
    elif not divides:
        report = p.limit if p.uses_nixl else p.fail
        report("tp_not_divisible", p.tp, "one must divide the other")
    elif p.p.tp != p.c.tp and p.heads and not (either_divides(p.heads, p.p.tp) and either_divides(p.heads, p.c.tp)):
        p.unknown("unsupported", p.tp, f"each must divide model.kv_heads ({p.heads}) or be a multiple of it")
    if p.c.pcp > 1 and p.uses_mooncake_copy:
        p.unknown("unsupported", p.pcp, f"{p.name} has no known rule for a consumer with PCP")
    elif p.c.pcp > 1:
        p.limit("consumer_pcp", p.pcp, "a consumer must have 1")
    if not p.layers and p.stages_overlap:
        p.unknown("pp_mismatch", p.pp, "give model.layers, which decides the stages that overlap")
    elif p.layers and max(p.p.pp, p.c.pp) > max(p.layers, layer_count(p.consumer)):
        p.fail("pp_mismatch", p.pp, f"neither may exceed model.layers ({p.layers})")


def _lacks(p: Pair, field: Field) -> bool:
    """Reports whether the rules need a field that the specs do not give."""
    given = [bool(field.compared(spec)) for spec in (p.producer, p.consumer)]
    if all(given):
        return False
    has_dcp = p.p.dcp > 1 or p.c.dcp > 1
    hashed = p.uses_nixl and not p.skips_hash and bool(p.producer.kv.hash and p.consumer.kv.hash)
    setting = field.connectors is not None and p.compares(field) and not hashed
    match field.name:
        case "model.weights":
            names_checkpoint = any(given) or bool(p.producer.kv.model_path or p.consumer.kv.model_path)
            return names_checkpoint and not same_pin(p.producer.model, p.consumer.model)
        case "model.layers":  # One side is enough for the model's shape.
            return not p.layers and p.stages_overlap
        case "model.kv_heads":
            return not p.heads and (p.p.tp != p.c.tp or has_dcp)
        case "model.mla":
            return _turns_on(p, Pair.assume_mla)
        case "model.hybrid":
            return _turns_on(p, Pair.assume_hybrid)
        case "model.context_length" | "kv.fabric":
            return any(given)
        case "kv.dtype":
            return not hashed
        case "kv.block_size":
            return p.same_connector and (p.name != "generic" or has_dcp)
        case "kv.layout" if p.name == "sglang":  # Only a few models have a layout there.
            return p.same_connector and any(given)
        case "kv.layout":
            return p.same_connector and (p.uses_nixl or p.uses_mooncake_copy) and not p.mla
        case "kv.engine_version":
            return setting or _turns_on(p, Pair.assume_newest)
        case "kv.draft_model":
            return setting and (has_draft(p.producer) or has_draft(p.consumer))
        case "kv.sliding_window_dtype":
            return setting and p.both_have("sliding_window_dtype")
        case "kv.transfer_mode":
            return setting and p.both_have("transfer_modes")
    return setting


def _turns_on(p: Pair, assume: Callable[[Pair], bool]) -> bool:
    """Reports whether an assumption that the specs allow would change the findings."""
    guess = Pair(p.producer, p.consumer)
    return assume(guess) and _check(guess).mismatches(*Severity) != p.mismatches(*Severity)
