"""Divides ready engines into pools. It mirrors the Go package plan, and shared vectors keep the two identical."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ._pair import show
from .engine import Mismatch, Spec, Summary
from .pairing import failures, mismatches
from .replies import Pool, Pools, Unpaired


@dataclass(eq=False)
class _Group:
    """The ready engines that are equal in all that the rules read."""

    key: str
    spec: Spec
    names: list[str] = field(default_factory=list)

    @property
    def produces(self) -> bool:
        return self.spec.role in ("prefill", "both")

    @property
    def consumes(self) -> bool:
        return self.spec.role in ("decode", "both")

    def meets(self, other: "_Group") -> bool:
        """Reports whether a router could pair an engine of this group with one of the other."""
        return (self.produces and other.consumes) or (other.produces and self.consumes)

    def failures_with(self, other: "_Group") -> tuple[Mismatch, ...]:
        """Returns why this group fails as the other's producer, or else as its consumer."""
        for producer, consumer in ((self, other), (other, self)):
            reasons = failures(producer.spec, consumer.spec) if producer.produces and consumer.consumes else ()
            if reasons:
                return reasons
        return ()

    def fits(self, *others: "_Group") -> bool:
        return not any(self.failures_with(other) for other in others)


def pools(engines: Iterable[Summary]) -> Pools:
    """Divides the ready engines into pools, and ignores the others.

    Pairing is not transitive, so pools are a choice. The spec that most engines have starts a pool with its commonest
    partner, and every other spec joins the first pool in which it fails with no member. The engines' order does not
    matter, and the rules are applied to distinct specs, not to engines.
    """
    found: list[Pool] = []
    unpaired: list[Unpaired] = []
    for groups in _groups_by_model(engines):
        free = groups
        for seed in groups:
            members = _grow(seed, free) if seed in free else []
            if members:
                found.append(_pool_of(members))
                free = [group for group in free if group not in members]
        for group in free:
            unpaired += _explain(group, groups)
    return Pools(
        pools=tuple(sorted(found, key=lambda pool: (pool.model, pool.revision, pool.id))),
        unpaired=tuple(sorted(unpaired, key=lambda engine: engine.name)),
    )


def _groups_by_model(engines: Iterable[Summary]) -> Iterable[list[_Group]]:
    """Returns each model's groups, the largest first."""
    by_key: dict[str, _Group] = {}
    for engine in sorted(engines, key=lambda engine: engine.name):
        if engine.state == "ready":
            key = _key(engine)
            by_key.setdefault(key, _Group(key, engine)).names.append(engine.name)
    by_model: dict[str, list[_Group]] = {}
    for group in sorted(by_key.values(), key=lambda group: (-len(group.names), group.key)):
        by_model.setdefault(group.spec.model.name, []).append(group)
    return by_model.values()


def _key(spec: Spec) -> str:
    """Returns a line for each value that the rules read. Ids are digests of this, so absent values are left out."""
    model, kv, sizes = spec.model, spec.kv, spec.parallel
    values: list[tuple[str, object]] = [
        ("role", spec.role),
        ("connector", spec.connector or "generic"),
        ("name", model.name),
        ("revision", model.revision),
        ("layers", model.layers),
        ("kv_heads", model.kv_heads),
        ("mla", "" if model.mla is None else show(model.mla)),
        ("hybrid", "" if model.hybrid is None else show(model.hybrid)),
        ("dtype", kv.dtype),
        ("block_size", kv.block_size),
        ("layout", kv.layout),
        ("hash", kv.hash),
        ("fabric", kv.fabric),
        ("dtype_setting", kv.dtype_setting),
        ("transfer_backend", kv.transfer_backend),
        ("engine_version", kv.engine_version),
        ("model_path", kv.model_path),
        ("model_dtype", kv.model_dtype),
        ("attention_backend", kv.attention_backend),
        ("draft", kv.draft),
        *((axis, getattr(sizes, axis)) for axis in ("pp", "tp", "pcp", "dcp") if getattr(sizes, axis) > 1),
        *(("pp_layers", layers) for layers in sizes.pp_layers),
        *(("feature", feature) for feature in spec.features),
    ]
    return "".join(f"{name}={value}\n" for name, value in values if value)


def _grow(seed: _Group, free: Sequence[_Group]) -> list[_Group]:
    """Returns the pool that seed starts among the free groups, which is empty if it has no partner there."""
    partner = next((group for group in free if seed.meets(group) and group.fits(seed, group)), None)
    if partner is None or not seed.fits(seed):
        return []
    members = [seed] if partner is seed else [seed, partner]
    for group in free:
        if group not in members and group.fits(*members, group):
            members.append(group)
    return members


def _pool_of(members: Sequence[_Group]) -> Pool:
    members = sorted(members, key=lambda group: group.key)
    producers = [group for group in members if group.produces]
    consumers = [group for group in members if group.consumes]
    warnings = (reason for p in producers for c in consumers for reason in mismatches(p.spec, c.spec))
    spec = members[0].spec
    return Pool(
        id=hashlib.sha256(producers[0].key.encode()).hexdigest()[:12],
        model=spec.model.name,
        revision=spec.model.revision,
        connector=spec.connector or "generic",
        prefill=tuple(sorted(name for group in producers for name in group.names)),
        decode=tuple(sorted(name for group in consumers for name in group.names)),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _explain(group: _Group, groups: Sequence[_Group]) -> list[Unpaired]:
    """Says why a group is in no pool, by the commonest spec that it fails with, and of its own revision if possible."""
    role, model = group.spec.role, group.spec.model
    candidates = sorted(groups, key=lambda other: other.spec.model.revision != model.revision)
    other = next((other for other in candidates if not group.fits(other)), None)
    if other is None:
        lacking = "decode" if role == "prefill" else "prefill"
        against = ""
        reasons: tuple[Mismatch, ...] = (
            Mismatch("no_partner", f"model {show(model.name)} has no ready {lacking} engine"),
        )
    else:
        against, reasons = other.names[0], group.failures_with(other)
    return [
        Unpaired(name=name, role=role, model=model.name, revision=model.revision, against=against, reasons=reasons)
        for name in group.names
    ]
