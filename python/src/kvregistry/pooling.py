"""Divides ready engines into pools. It mirrors the Go package plan, and shared vectors keep the two identical."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ._members import clash, failures_between, unproven
from ._pair import connector_name, consumes, produces, show
from ._tables import FIELDS
from .engine import Mismatch, Spec, Summary
from .pairing import judge
from .replies import Pool, Pools, Unpaired


@dataclass(eq=False)
class _Group:
    """The ready engines that are equal in all that the rules read."""

    key: str
    spec: Spec
    names: list[str] = field(default_factory=list)

    def meets(self, other: "_Group") -> bool:
        """Reports whether a router could pair an engine of this group with one of the other."""
        return (produces(self.spec) and consumes(other.spec)) or (produces(other.spec) and consumes(self.spec))

    def fails_with_its_revision(self, groups: Sequence["_Group"]) -> bool:
        """Reports whether its revision has the other side, all of which it fails with. It then needs mending."""
        own = [other for other in groups if self.meets(other) and other.spec.model.revision == self.spec.model.revision]
        return bool(own) and all(failures_between(self.spec, other.spec) for other in own)

    def clash(self, members: Sequence["_Group"]) -> tuple["_Group", tuple[Mismatch, ...]] | None:
        """Returns the member that keeps this group out of a pool, which may be itself, and the reasons."""
        found = clash(self.spec, [member.spec for member in members])
        if found:
            return members[found[0]], found[1]
        reasons = failures_between(self.spec, self.spec)
        return (self, reasons) if reasons else None

    def fits(self, members: Sequence["_Group"], strict: bool) -> bool:
        """Reports whether it can join the members. If strict, it must also not be unproven with a partner."""
        if strict and any(self.meets(member) and unproven(self.spec, member.spec) for member in members):
            return False
        return self.clash(members) is None


def pools(engines: Iterable[Summary]) -> Pools:
    """Divides the ready engines into pools, and ignores the others.

    Pairing is not transitive, so pools are a choice. The spec that most engines have starts a pool with its commonest
    partner, and every other spec joins the first pool in which it clashes with no member. A revision on one side only
    keeps specs apart as long as each finds a pool otherwise. The engines' order does not matter, and the rules are
    applied to distinct specs, not to engines.
    """
    found: list[Pool] = []
    unpaired: list[Unpaired] = []
    for groups in _groups_by_model(engines):
        grown, free = _grow_pools(groups, strict=True)
        more, free = _grow_pools(free, strict=False)
        grown += more
        left: list[_Group] = []
        for group in free:
            strict = group.fails_with_its_revision(groups)
            next((members for members in grown if group.fits(members, strict)), left).append(group)
        for group in left:
            unpaired += _explain(group, groups, grown)
        found += map(_pool_of, grown)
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
    lines = []
    for row in FIELDS:
        name = "feature" if row.name == "features" else row.name.rpartition(".")[2]
        value = connector_name(spec) if row.name == "connector" else row.value(spec)
        for item in value if row.form == "list" else [value]:
            if isinstance(item, bool):
                lines.append(f"{name}={show(item)}\n")
            elif item and not (row.form == "size" and item == 1):
                lines.append(f"{name}={item}\n")
    return "".join(lines)


def _grow_pools(free: list[_Group], strict: bool) -> tuple[list[list[_Group]], list[_Group]]:
    """Starts a pool with each free group in turn, and returns the pools and the groups that are left."""
    grown = []
    for seed in tuple(free):
        members = _grow(seed, free, strict) if seed in free else []
        if members:
            grown.append(members)
            free = [group for group in free if group not in members]
    return grown, free


def _grow(seed: _Group, free: Sequence[_Group], strict: bool) -> list[_Group]:
    """Returns the pool that seed starts among the free groups, which is empty if it has no partner there."""
    partner = next((group for group in free if seed.meets(group) and group.fits([seed], strict)), None)
    if partner is None or not seed.fits([], strict):
        return []
    members = [seed] if partner is seed else [seed, partner]
    for group in free:
        if group not in members and group.fits(members, strict):
            members.append(group)
    return members


def _pool_of(members: Sequence[_Group]) -> Pool:
    members = sorted(members, key=lambda group: group.key)
    producers = [group for group in members if produces(group.spec)]
    consumers = [group for group in members if consumes(group.spec)]
    warnings = (doubt for p in producers for c in consumers for doubt in judge(p.spec, c.spec).doubts)
    models = [group.spec.model for group in members]
    return Pool(
        id=hashlib.sha256(producers[0].key.encode()).hexdigest()[:12],
        model=models[0].name,
        revision=next((model.revision for model in models if model.revision), ""),
        weights=next((model.weights for model in models if model.weights), ""),
        connector=connector_name(members[0].spec),
        prefill=tuple(sorted(name for group in producers for name in group.names)),
        decode=tuple(sorted(name for group in consumers for name in group.names)),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _explain(group: _Group, groups: Sequence[_Group], grown: Sequence[Sequence[_Group]]) -> list[Unpaired]:
    """Says why a group is in no pool: by the commonest spec that it fails with, of its own revision if possible, or
    else by what keeps it out of the first pool."""
    role, model = group.spec.role, group.spec.model
    candidates = sorted(groups, key=lambda other: other.spec.model.revision != model.revision)
    pairs = ((other, failures_between(group.spec, other.spec)) for other in candidates)
    found = next(((other, reasons) for other, reasons in pairs if reasons), None)
    if found is None and grown:
        found = group.clash(grown[0])
    if found:
        against, reasons = found[0].names[0], found[1]
    else:
        lacking = "decode" if role == "prefill" else "prefill"
        against, reasons = "", (Mismatch("no_partner", f"model {show(model.name)} has no ready {lacking} engine"),)
    return [
        Unpaired(
            name=name,
            role=role,
            model=model.name,
            revision=model.revision,
            weights=model.weights,
            against=against,
            reasons=reasons,
        )
        for name in group.names
    ]
