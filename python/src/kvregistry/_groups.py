"""Groups of equal specs, and which groups could be partners. It mirrors the Go package plan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ._members import clash, failures_between, unproven
from ._model import pinned, same_method
from ._pair import connector_name, consumes, produces, show
from ._tables import FIELDS, Field
from .engine import Mismatch, Spec, Summary


@dataclass(eq=False)
class Group:
    """The ready engines that are equal in all that the rules read."""

    key: str
    """The least of the engines' keys. The spec is the one that has it."""
    spec: Spec
    names: list[str] = field(default_factory=list)
    place: int = 0
    """Its index among the groups of its model."""
    pool: int | None = None
    """The index of the pool that has taken it."""

    def meets(self, other: "Group") -> bool:
        """Reports whether a router could pair an engine of this group with one of the other."""
        return (produces(self.spec) and consumes(other.spec)) or (produces(other.spec) and consumes(self.spec))

    def clash(self, members: Sequence["Group"]) -> tuple["Group", tuple[Mismatch, ...]] | None:
        """Returns the member that keeps this group out of a pool, which may be itself, and the reasons."""
        found = clash(self.spec, [member.spec for member in members])
        if found:
            return members[found[0]], found[1]
        reasons = failures_between(self.spec, self.spec)
        return (self, reasons) if reasons else None

    def fits(self, members: Sequence["Group"], strict: bool) -> bool:
        """Reports whether it can join the members. If strict, it must also not be unproven with a partner."""
        if strict and any(self.meets(member) and unproven(self.spec, member.spec) for member in members):
            return False
        return self.clash(members) is None


def groups_by_model(engines: Iterable[Summary]) -> Iterable[list[Group]]:
    """Returns each model's groups, the largest first."""
    by_key: dict[str, Group] = {}
    for engine in sorted(engines, key=lambda engine: engine.name):
        if engine.state != "ready":
            continue
        key = shared = _key(engine)
        # Only NIXL compares paths. For the other rules it is enough that there is one.
        if engine.kv.model_path and engine.connector not in ("nixl", "nixl-push"):
            shared = _key(replace(engine, kv=replace(engine.kv, model_path="/")))
        group = by_key.setdefault(shared, Group(key, engine))
        if key < group.key:
            group.key, group.spec = key, engine
        group.names.append(engine.name)
    by_model: dict[str, list[Group]] = {}
    for group in sorted(by_key.values(), key=lambda group: (-len(group.names), group.key)):
        groups = by_model.setdefault(group.spec.model.name, [])
        group.place = len(groups)
        groups.append(group)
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


class PartnerIndex:
    """Divides one model's groups by the fields that must be equal, so that the rules are applied to few pairs."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        first = next((group.spec.model.weights for group in groups if group.spec.model.weights), "")

        def weights(spec: Spec) -> str:
            """One revision vouches for any weights, and only digests of one method can be compared."""
            return "" if pinned(spec.model) or not same_method(spec.model.weights, first) else spec.model.weights

        # A pair fails if both sides have a value and differ in it, but for a setting where they have one kv.hash.
        values: list[tuple[Callable[[Spec], object], bool]] = [(lambda s: s.model.revision, False), (weights, False)]
        values += [(partial(_binding, row), row.connectors is not None) for row in FIELDS if row.equal]
        indexed = ((value, self._index(value), setting) for value, setting in values)
        self._dividers = [(value, by_value, setting) for value, by_value, setting in indexed if len(by_value) > 1]
        self._by_hash = self._index(lambda spec: spec.kv.hash)

    def _index(self, value: Callable[[Spec], object]) -> dict[object, list[Group]]:
        index: dict[object, list[Group]] = {}
        for group in self.groups:
            index.setdefault(value(group.spec) or "", []).append(group)
        return index

    def candidates(self, *of: Group) -> list[Group]:
        """Returns, in order, all that could be a partner of one of the given groups, and perhaps more."""
        found = {other for g in of for part in self._narrowest(g.spec) for other in part if g.meets(other)}
        return sorted(found, key=lambda group: group.place)

    def _narrowest(self, spec: Spec) -> list[Sequence[Group]]:
        options: list[list[Sequence[Group]]] = [[self.groups]]
        for value, by_value, setting in self._dividers:
            if own := value(spec):
                same_hash = self._by_hash[spec.kv.hash] if setting and spec.kv.hash else []
                options.append([by_value[own], by_value.get("", []), same_hash])
        return min(options, key=lambda parts: sum(map(len, parts)))


def _binding(row: Field, spec: Spec) -> object:
    """Returns the value that a partner must match if it has one too."""
    in_handshake = row.connectors is not None or row.name == "kv.hash"
    counts = row.connectors is None or spec.connector in row.connectors
    return row.compared(spec) if counts and not (in_handshake and "skip_compat_hash" in spec.features) else ""
