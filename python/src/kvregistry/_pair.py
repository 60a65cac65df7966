"""A producer and a consumer, and the checks that several connectors share. It mirrors the Go package plan."""

import itertools

from .engine import Mismatch, Spec

_OLD_LAYOUT_NAMES = {"HND": "LBHNC", "NHD": "LBNHC"}
_INTERLEAVED_HEADS = ("LBNHC", "LHBNC", "BLNHC", "BHLNC")


def either_divides(a: int, b: int) -> bool:
    """Reports whether one size divides the other."""
    return a % b == 0 or b % a == 0


def differ(a: object, b: object) -> bool:
    """Reports whether both sides give a value, and not the same one."""
    return bool(a and b and a != b)


def layer_count(spec: Spec) -> int:
    return spec.model.layers or sum(spec.parallel.pp_layers)


def _release_unknown(spec: Spec) -> bool:
    """Reports whether a feature may be missing only because nobody listed any."""
    return not spec.kv.engine_version and not spec.features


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
        self.name = producer.connector or "generic"
        self.mla = bool(consumer.model.mla if producer.model.mla is None else producer.model.mla)
        self.heads = 1 if self.mla else producer.model.kv_heads or consumer.model.kv_heads
        self.layers = layer_count(producer) or layer_count(consumer)
        self.blocks = (producer.kv.block_size, consumer.kv.block_size)
        self.layouts = (_layout_name(producer.kv.layout), _layout_name(consumer.kv.layout))
        self.interleaved = tuple(layout in _INTERLEAVED_HEADS for layout in self.layouts)
        self.hybrid = bool(consumer.model.hybrid if producer.model.hybrid is None else producer.model.hybrid)
        # Leaves out the refusals that only ask for more to be said.
        self.only_known = False
        # Gives every release's features to a side whose release is unknown.
        self.newest = False
        self.reasons: list[Mismatch] = []

    def refuse(self, code: str, field: str, producer: object, consumer: object, rule: str) -> None:
        detail = f"{field} is {show(producer)} on the producer and {show(consumer)} on the consumer: {rule}"
        self.reasons.append(Mismatch(code, detail))

    def refuse_size(self, code: str, axis: str, rule: str) -> None:
        self.refuse(code, f"parallel.{axis}", getattr(self.p, axis), getattr(self.c, axis), rule)

    def refuse_blocks(self, rule: str) -> None:
        self.refuse("kv_mismatch", "kv.block_size", *self.blocks, rule)

    def refuse_layouts(self, rule: str) -> None:
        self.refuse("kv_mismatch", "kv.layout", self.producer.kv.layout, self.consumer.kv.layout, rule)

    def both_have(self, feature: str) -> bool:
        """Reports whether the two engines have a feature that comes with a release."""
        return all(
            feature in spec.features or (self.newest and _release_unknown(spec))
            for spec in (self.producer, self.consumer)
        )

    def guesses(self) -> list["Pair"]:
        """Returns the pair, unchecked, under every reading of what its specs leave open."""
        a, b = self.producer, self.consumer
        open_mla = not self.heads and a.model.mla is None and b.model.mla is None
        open_hybrid = a.model.hybrid is None and b.model.hybrid is None
        open_release = self.name != "generic" and (_release_unknown(a) or _release_unknown(b))
        found = []
        for mla, hybrid, newest in itertools.product({False, open_mla}, {False, open_hybrid}, {False, open_release}):
            guess = Pair(a, b)
            if mla:
                guess.mla, guess.heads = True, 1
            guess.hybrid |= hybrid
            guess.newest = newest
            found.append(guess)
        return found

    def uses_nixl(self) -> bool:
        return self.name in ("nixl", "nixl-push")

    def replicates(self, tp: int) -> bool:
        """Reports whether this TP size holds copies of a KV head. Connectors never split MLA by head."""
        return not self.mla and 0 < self.heads < tp

    def check_equal_blocks(self) -> None:
        if differ(*self.blocks):
            self.refuse_blocks(f"{self.name} needs them equal")

    def check_layouts(self, splits_heads: bool) -> None:
        """Checks a connector that copies blocks without converting their layout."""
        if self.mla:
            return
        if differ(*self.layouts):
            self.refuse_layouts(f"{self.name} needs them equal")
        elif splits_heads and any(self.interleaved):
            self.refuse_layouts(
                f"between tp {self.p.tp} and tp {self.c.tp}, {self.name} needs each head contiguous, as in HND (LBHNC)"
            )

    def check_single_consumer_stage(self) -> None:
        if self.c.pp > 1:
            self.refuse_size("pp_mismatch", "pp", f"{self.name} needs 1 on the consumer")

    def check_same_split(self) -> None:
        if self.p.pp != self.c.pp:
            return
        if self.only_known and self.name == "sglang" and not (self.p.pp_layers and self.c.pp_layers):
            return  # The split that stands in for an absent one is vLLM's, and SGLang's own may be the other side's.
        # vLLM gives the spare layers to the stages just before the last one.
        stages = self.p.pp
        even, spare = divmod(self.layers, stages)
        default = [even + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
        for stage, (a, b) in enumerate(zip(self.p.pp_layers or default, self.c.pp_layers or default, strict=False)):
            if a != b:
                rule = f"{self.name} pairs equal pipelines stage by stage"
                self.refuse("pp_mismatch", f"parallel.pp_layers[{stage}]", a, b, rule)
                return
