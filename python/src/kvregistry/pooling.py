"""Divides ready engines into pools. It mirrors the Go package plan, and shared vectors keep the two identical."""

import hashlib
from collections.abc import Iterable, Sequence

from ._groups import Group, PartnerIndex, groups_by_model
from ._members import failures_between
from ._pair import connector_name, consumes, produces, show
from .engine import Mismatch, Summary
from .pairing import judge
from .replies import Pool, Pools, Unpaired


def pools(engines: Iterable[Summary]) -> Pools:
    """Divides the ready engines into pools, and ignores the others.

    Pairing is not transitive, so pools are a choice. The spec that most engines have starts a pool with its commonest
    partner, and every other spec joins the first pool in which it clashes with no member. A revision on one side only
    keeps specs apart as long as each finds a pool otherwise. The engines' order does not matter, and the rules are
    applied to distinct specs, not to engines.
    """
    found: list[Pool] = []
    unpaired: list[Unpaired] = []
    for groups in groups_by_model(engines):
        index = PartnerIndex(groups)
        grown: list[list[Group]] = []
        for strict in (True, False):
            for seed in groups:
                _grow(seed, index, grown, strict)
        for group in groups:
            if group.pool is None:
                _join_first_pool(group, index, grown)
        for group in groups:
            if group.pool is None:
                unpaired += _explain(group, groups, grown)
        found += map(_pool_of, grown)
    return Pools(
        pools=tuple(sorted(found, key=lambda pool: (pool.model, pool.revision, pool.id))),
        unpaired=tuple(sorted(unpaired, key=lambda engine: engine.name)),
    )


def _grow(seed: Group, index: PartnerIndex, grown: list[list[Group]], strict: bool) -> None:
    """Starts a pool with seed among the free groups, unless it is taken or has no partner there."""
    if seed.pool is not None or not seed.fits([], strict):
        return
    partner = next((g for g in index.candidates(seed) if g.pool is None and g.fits([seed], strict)), None)
    if partner is None:
        return
    members = [seed] if partner is seed else [seed, partner]
    seed.pool = partner.pool = len(grown)
    # Every other member is a partner of one of these two.
    for group in index.candidates(seed, partner):
        if group.pool is None and group.fits(members, strict):
            group.pool = len(grown)
            members.append(group)
    grown.append(members)


def _join_first_pool(group: Group, index: PartnerIndex, grown: list[list[Group]]) -> None:
    candidates = index.candidates(group)
    places = sorted({partner.pool for partner in candidates if partner.pool is not None})
    if not places:
        return

    def own(other: Group) -> bool:
        return group.meets(other) and other.spec.model.revision == group.spec.model.revision

    # One that fails with all the other side of its revision needs mending, and no partner of other weights.
    pairs = any(own(other) and not failures_between(group.spec, other.spec) for other in candidates)
    strict = not pairs and any(map(own, index.groups))
    group.pool = next((place for place in places if group.fits(grown[place], strict)), None)
    if group.pool is not None:
        grown[group.pool].append(group)


def _pool_of(members: Sequence[Group]) -> Pool:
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


def _explain(group: Group, groups: Sequence[Group], grown: Sequence[Sequence[Group]]) -> list[Unpaired]:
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
