"""Which engines can be in one pool. It mirrors the Go package plan."""

from collections.abc import Sequence

from ._model import one_sided_revision, same_method, same_pin
from ._pair import Pair, consumes, produces, show
from ._tables import FIELDS, Subject, differ
from .engine import Mismatch, Spec
from .pairing import failures


def clash(spec: Spec, members: Sequence[Spec]) -> tuple[int, tuple[Mismatch, ...]] | None:
    """Returns the index of the member that keeps an engine out of their pool, and why, or None if none does.

    It clashes with a member that it fails with as a pair. It also clashes with a member of its own side if some engine
    of the other side would get wrong KV with one of the two.
    """
    for check in (failures_between, _sibling_failures):
        for index, member in enumerate(members):
            reasons = check(spec, member)
            if reasons:
                return index, reasons
    return _conversion_clash(spec, members)


def unproven(a: Spec, b: Spec) -> bool:
    """Reports whether only one spec gives a revision, and no digests show that their weights are the same."""
    return one_sided_revision(a.model, b.model) and not "" != a.model.weights == b.model.weights


def failures_between(a: Spec, b: Spec) -> tuple[Mismatch, ...]:
    """Returns why a fails as b's producer, or else as its consumer."""
    for producer, consumer in ((a, b), (b, a)):
        reasons = failures(producer, consumer) if produces(producer) and consumes(consumer) else ()
        if reasons:
            return reasons
    return ()


def _sibling_failures(a: Spec, b: Spec) -> tuple[Mismatch, ...]:
    """Compares two engines of one side. A peer that does not give a field pairs with both, but has one value of it."""
    if a.role != b.role or a.role == "both":
        return ()
    found: list[tuple[str, Subject | None]] = []
    x, y = a.model, b.model
    if differ(x.revision, y.revision):
        found.append(("model_mismatch", Subject("model.revision", x.revision, y.revision)))
    if differ(x.weights, y.weights) and same_method(x.weights, y.weights) and not same_pin(x, y):
        found.append(("model_mismatch", Subject("model.weights", x.weights, y.weights)))
    found += [(field.code, field.difference(a, b)) for field in FIELDS if field.corrupts]
    # These connectors copy blocks as they are, and their handshakes do not always notice.
    p = Pair(a, b)
    if p.same_connector and (p.uses_mooncake_copy or p.name == "ascend-hybrid"):
        if differ(*p.block_sizes):
            found.append(("kv_mismatch", p.blocks))
        if p.orders_differ:
            found.append(("kv_mismatch", p.layouts))
    return tuple(
        Mismatch(
            code,
            f"{on.field} is {show(on.producer)} on this {a.role} engine and {show(on.consumer)} on the other: "
            "one of them would exchange wrong KV with the pool",
        )
        for code, on in found
        if on
    )


def _conversion_clash(spec: Spec, members: Sequence[Spec]) -> tuple[int, tuple[Mismatch, ...]] | None:
    """Checks what one NIXL handshake turns on for every transfer of its consumer."""
    everyone = [*members, spec]
    for consumer in filter(_converts, everyone):
        for index, member in enumerate(members):
            # The members agree among themselves, so spec is the consumer or one of the two producers.
            for other in everyone if consumer is spec else [spec]:
                on = _mixed_conversion(other, member, consumer)
                if on:
                    detail = (
                        f"{on.field} is {show(on.producer)} on one producer and {show(on.consumer)} on another: "
                        "a consumer that converts the KV of one converts that of both"
                    )
                    return index, (Mismatch("kv_mismatch", detail),)
    return None


def _converts(consumer: Spec) -> bool:
    asked = "permute_local_kv" in consumer.features or "skip_compat_hash" in consumer.features
    return consumer.connector == "nixl" and consumes(consumer) and asked


def _mixed_conversion(a: Spec, b: Spec, consumer: Spec) -> Subject | None:
    """Returns the field for which a consumer would convert the KV of only one of two producers."""
    if not produces(a) or not produces(b):
        return None
    if a.kv.layout and b.kv.layout and Pair(a, consumer).permutes != Pair(b, consumer).permutes:
        return Subject("kv.layout", a.kv.layout, b.kv.layout)
    # The CPU's backend converts another backend's KV.
    on_cpu = [spec.kv.attention_backend.lower() == "cpu_attn" for spec in (a, b, consumer)]
    if on_cpu[2] and a.kv.attention_backend and b.kv.attention_backend and on_cpu[0] != on_cpu[1]:
        return Subject("kv.attention_backend", a.kv.attention_backend, b.kv.attention_backend)
    return None
