"""A producer and a consumer being judged. It mirrors the Go package plan."""

from collections.abc import Callable
from enum import IntEnum

from ._tables import CHANGES, UPSTREAMS, Field, Subject, Version, differ, layer_count
from .engine import Mismatch, Spec

_OLD_LAYOUT_NAMES = {"HND": "LBHNC", "NHD": "LBNHC"}
_INTERLEAVED_HEADS = ("LBNHC", "LHBNC", "BLNHC", "BHLNC")

Report = Callable[[str, Subject, str], None]


class Severity(IntEnum):
    DOUBTED = 0
    UNLINKED = 1
    """A doubt that leaves the links unknown."""
    FAILING = 2


def either_divides(a: int, b: int) -> bool:
    """Reports whether one size divides the other."""
    return a % b == 0 or b % a == 0


def connector_name(spec: Spec) -> str:
    return spec.connector or "generic"


def produces(spec: Spec) -> bool:
    return spec.role in ("prefill", "both")


def consumes(spec: Spec) -> bool:
    return spec.role in ("decode", "both")


def has_draft(spec: Spec) -> bool:
    return spec.kv.draft.lower() not in ("", "none")


def _layout_name(layout: str) -> str:
    return _OLD_LAYOUT_NAMES.get(layout.upper(), layout.upper())


def show(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"' if value else "absent"
    return str(value).lower()


class Pair:
    """What only one of the specs says about the model is taken to hold for both."""

    def __init__(self, producer: Spec, consumer: Spec) -> None:
        self.producer, self.consumer = producer, consumer
        self.p, self.c = producer.parallel, consumer.parallel
        self.name = connector_name(consumer if connector_name(producer) == "generic" else producer)
        self.same_connector = connector_name(producer) == connector_name(consumer)
        self.uses_nixl = self.name in ("nixl", "nixl-push")
        self.uses_ascend = self.name in ("ascend", "ascend-layerwise", "ascend-hybrid")
        self.uses_mooncake_copy = self.name in ("mooncake", "mooncake-pull", "flagcx")
        self.upstream = UPSTREAMS.get(self.name)
        self.versions = {
            "producer": Version(producer.kv.engine_version),
            "consumer": Version(consumer.kv.engine_version),
        }

        self.mla = bool(consumer.model.mla if producer.model.mla is None else producer.model.mla)
        self.hybrid = bool(consumer.model.hybrid if producer.model.hybrid is None else producer.model.hybrid)
        self.heads = 1 if self.mla else producer.model.kv_heads or consumer.model.kv_heads
        self.layers = layer_count(producer) or layer_count(consumer)
        self.block_sizes = (producer.kv.block_size, consumer.kv.block_size)
        self.layout_names = (_layout_name(producer.kv.layout), _layout_name(consumer.kv.layout))
        self.interleaved = tuple(layout in _INTERLEAVED_HEADS for layout in self.layout_names)
        modes = (producer.kv.transfer_mode.lower(), consumer.kv.transfer_mode.lower())
        self.layerwise = self.name == "mooncake" and "layerwise" in modes
        # It takes a layer count to tell which stages share layers.
        self.stages_overlap = (self.p.pp != self.c.pp or self.layerwise) and min(self.p.pp, self.c.pp) > 1

        self.tp = Subject("parallel.tp", self.p.tp, self.c.tp)
        self.pp = Subject("parallel.pp", self.p.pp, self.c.pp)
        self.dcp = Subject("parallel.dcp", self.p.dcp, self.c.dcp)
        self.pcp = Subject("parallel.pcp", self.p.pcp, self.c.pcp)
        self.blocks = Subject("kv.block_size", *self.block_sizes)
        self.layouts = Subject("kv.layout", producer.kv.layout, consumer.kv.layout)

        # Gives every change to a side whose version is vague.
        self.newest = False
        self.findings: list[tuple[Mismatch, Severity]] = []

    def _add(self, severity: Severity, code: str, on: Subject, rule: str) -> None:
        detail = f"{on.field} is {show(on.producer)} on the producer and {show(on.consumer)} on the consumer: {rule}"
        self.findings.append((Mismatch(code, detail), severity))

    def fail(self, code: str, on: Subject, rule: str) -> None:
        """For what corrupts, hangs or is compared by a handshake. It fails on every version."""
        self._add(Severity.FAILING, code, on, rule)

    def limit(self, code: str, on: Subject, rule: str) -> None:
        """For what upstream refuses loudly, so that a newer release will either refuse it too or serve it."""
        upstream = self.upstream
        if upstream is None or not any(v.dev or v.release > upstream.checked for v in self.versions.values()):
            self.fail(code, on, rule)
            return
        # Links are defined for any heads, stages and layouts, and for any block sizes unless tokens are dealt out.
        whole_blocks = self.p.pcp * self.p.dcp * self.c.dcp == 1
        linked = code in ("replicated_heads", "pp_mismatch") or (code == "kv_mismatch" and whole_blocks)
        report = self.doubt if linked else self.unknown
        report(code, on, f"{rule} (last checked on {upstream.name} {'.'.join(map(str, upstream.checked))})")

    def doubt(self, code: str, on: Subject, rule: str) -> None:
        """For what may matter, and leaves the links as they are."""
        self._add(Severity.DOUBTED, code, on, rule)

    def unknown(self, code: str, on: Subject, rule: str) -> None:
        """For a doubt that leaves the links unknown."""
        self._add(Severity.UNLINKED, code, on, rule)

    def mismatches(self, *severities: Severity) -> list[Mismatch]:
        return [mismatch for mismatch, severity in self.findings if severity in severities]

    @property
    def fails(self) -> list[Mismatch]:
        return self.mismatches(Severity.FAILING)

    @property
    def doubts(self) -> list[Mismatch]:
        return self.mismatches(Severity.DOUBTED, Severity.UNLINKED)

    @property
    def reasons(self) -> list[Mismatch]:
        """Why the pair has no links: its failures, or else the doubts that leave the links unknown."""
        return self.fails or self.mismatches(Severity.UNLINKED)

    # Each assume method changes the pair and returns True, if the specs leave that open.

    def assume_mla(self) -> bool:
        if self.heads or self.producer.model.mla is not None or self.consumer.model.mla is not None:
            return False
        self.mla, self.heads = True, 1
        return True

    def assume_hybrid(self) -> bool:
        if self.producer.model.hybrid is not None or self.consumer.model.hybrid is not None:
            return False
        self.hybrid = True
        return True

    def assume_newest(self) -> bool:
        self.newest = self.upstream is not None and any(version.vague for version in self.versions.values())
        return self.newest

    def has(self, side: str, name: str) -> bool:
        """Reports whether the release of the "producer" or the "consumer" has a change."""
        change, version = CHANGES[name], self.versions[side]
        listed = change.feature and name in (self.producer if side == "producer" else self.consumer).features
        released = self.upstream is not None and version.release >= change.since
        return listed or released or (self.newest and version.vague)

    def both_have(self, name: str) -> bool:
        return self.has("producer", name) and self.has("consumer", name)

    @property
    def skips_hash(self) -> bool:
        handshaker = self.producer if self.name == "nixl-push" else self.consumer
        return self.uses_nixl and "skip_compat_hash" in handshaker.features

    @property
    def compares_settings(self) -> bool:
        """Whether the fields that belong to a connector's handshake count for this pair."""
        same_hash = "" != self.producer.kv.hash == self.consumer.kv.hash
        return self.same_connector and not self.skips_hash and not (self.uses_nixl and same_hash)

    def compares(self, field: Field) -> bool:
        """Reports whether the field must be equal for this pair."""
        if field.name == "kv.hash":
            return not self.skips_hash
        if field.connectors is None:
            return field.equal
        return self.name in field.connectors and self.compares_settings

    def replicates(self, tp: int) -> bool:
        """Reports whether this TP size holds copies of a KV head. Connectors never split MLA by head."""
        return not self.mla and 0 < self.heads < tp

    def several_heads(self, tp: int) -> bool:
        """Reports whether a rank of an engine of this TP size may hold more than one KV head."""
        return not self.heads or tp < self.heads

    @property
    def orders_differ(self) -> bool:
        """Whether the two layouts are known to put a block's bytes in other orders."""
        several = self.several_heads(min(self.p.tp, self.c.tp))
        return not self.mla and differ(*self.layout_names) and several and self.interleaved[0] != self.interleaved[1]

    @property
    def checks_layout_names(self) -> bool:
        """Whether a NIXL consumer's handshake compares the layouts."""
        return not self.mla and (not self.both_have("layer_views") or self.several_heads(self.c.tp))

    @property
    def permutes(self) -> bool:
        """Whether the handshake makes the consumer reorder what it receives. It refuses to for a hybrid."""
        asked = "permute_local_kv" in self.consumer.features and self.layout_names == ("LBHNC", "LBNHC")
        return asked and self.checks_layout_names and not self.hybrid
