"""The tables of the Go package plan, which generates _rules.py: the fields that the rules read, and the releases."""

import json
import re
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from . import _rules
from .engine import Spec

_DTYPES = {
    "auto": "",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp8": "fp8_e4m3",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}
_VERSION = re.compile(r"[vV]?([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?([^+]*dev)?")


class Subject(NamedTuple):
    """The field that a finding is about, with the producer's value and the consumer's."""

    field: str
    producer: object
    consumer: object


def differ(a: object, b: object) -> bool:
    """Reports whether both sides give a value, and not the same one."""
    return bool(a and b and a != b)


def layer_count(spec: Spec) -> int:
    return spec.model.layers or sum(spec.parallel.pp_layers)


@dataclass(frozen=True)
class Field:
    """A field of a spec that the rules read."""

    name: str
    equal: bool
    """A pair fails if both sides give the field and differ in it."""
    form: str
    corrupts: bool = False
    """All the members of a pool must agree in it."""
    connectors: list[str] | None = None
    """Those whose handshake compares it, or None for all."""

    @property
    def code(self) -> str:
        return "model_mismatch" if self.name.startswith("model.") else "kv_mismatch"

    def value(self, spec: Spec) -> Any:
        return reduce(getattr, self.name.split("."), spec)

    def _given(self, spec: Spec) -> Any:
        return layer_count(spec) if self.name == "model.layers" else self.value(spec)

    def compared(self, spec: Spec) -> str:
        """Returns the value that the rules compare, or ""."""
        value = self._given(spec)
        if isinstance(value, bool):
            return str(value)
        text = str(value or "")
        if self.form == "dtype":
            text = text.strip(" ").lower().removeprefix("torch.")
            return _DTYPES.get(text, text)
        return text.lower() if self.form == "caseless" else text

    def difference(self, a: Spec, b: Spec) -> Subject | None:
        if not differ(self.compared(a), self.compared(b)):
            return None
        return Subject(self.name, self._given(a), self._given(b))


@dataclass(frozen=True)
class Upstream:
    name: str
    checked: list[int]
    """The newest kv.engine_version on which its limits were checked."""
    connectors: list[str]


@dataclass(frozen=True)
class Change:
    """A difference between releases that the rules follow."""

    name: str
    since: list[int]
    feature: bool
    """An engine also has it by listing its name among its features."""


class Version:
    """A parsed kv.engine_version. A release candidate or a post-release counts as its release."""

    def __init__(self, text: str) -> None:
        match = _VERSION.match(text)
        self.known = match is not None
        self.release = [int(number or 0) for number in match.groups()[:3]] if match else [0, 0, 0]
        self.dev = bool(match and match[4])
        # A build between releases may have any later change.
        self.vague = self.dev or not self.known


def _rows(table: str) -> list[Any]:
    return [json.loads(line) for line in table.strip().splitlines()]


FIELDS = tuple(Field(**row) for row in _rows(_rules.FIELDS))
UPSTREAMS = {connector: Upstream(**row) for row in _rows(_rules.UPSTREAMS) for connector in row["connectors"]}
CHANGES = {row["name"]: Change(**row) for row in _rows(_rules.CHANGES)}
