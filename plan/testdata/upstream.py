"""Lifts definitions out of an upstream release, whose own imports need accelerators."""

import __future__

import ast
import collections
import copy
import dataclasses
import enum
import hashlib
import importlib.metadata
import logging
import math
import random
import re
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy

# For each consumer worker, the producer workers (tp * pcp_size + pcp) that may send to it.
Sources = list[list[int]]
# What both sides share, the producer and the consumer in the words of spec_test.go, and a run that raises to refuse.
Case = tuple[str, str, str, Callable[[], Sources | None]]


class Upstream:
    """A project as it is installed, or as its wheel in a folder has it."""

    def __init__(self, project: str, wheels: Path | None) -> None:
        self.wheels = wheels
        if wheels:
            (self.wheel,) = wheels.glob(project.replace("-", "_") + "-*.whl")
            self.version = self.wheel.name.split("-")[1]
        else:
            self.installed = importlib.metadata.distribution(project)
            self.version = self.installed.version.partition("+")[0]
        self.release = release(self.version)
        self.names: dict[str, Any] = {
            "__name__": __name__,
            "logger": logging.getLogger(__name__),
            "np": numpy,
            "dataclass": dataclasses.dataclass,
            "defaultdict": collections.defaultdict,
            "Enum": enum.Enum,
            **{m.__name__: m for m in (copy, hashlib, math, random, struct)},
        }

    def tree(self, path: str) -> ast.Module:
        if not self.wheels:
            return ast.parse(Path(str(self.installed.locate_file(path))).read_bytes())
        if "/" not in path:
            return ast.parse((self.wheels / path).read_bytes())
        with zipfile.ZipFile(self.wheel) as archive:
            return ast.parse(archive.read(path))

    def find(self, path: str, *names: str) -> list[Any]:
        found = {getattr(node, "name", ""): node for node in self.tree(path).body}
        if missing := set(names) - set(found):
            raise LookupError(f"{path} has no {', '.join(sorted(missing))}")
        return [found[name] for name in names]

    def run(self, path: str, body: list[ast.stmt]) -> None:
        flags = __future__.annotations.compiler_flag
        exec(compile(ast.Module(body, []), path, "exec", flags), self.names)

    def load(self, path: str, *names: str) -> None:
        self.run(path, self.find(path, *names))

    def methods(self, path: str, owner: str) -> Any:
        """Returns the class's plain methods on a class that takes any attributes."""
        (found,) = self.find(path, owner)
        functions = [n for n in found.body if isinstance(n, ast.FunctionDef) and n.name[:2] != "__"]
        plain = [n for n in functions if all(ast.unparse(d) == "staticmethod" for d in n.decorator_list)]
        self.run(path, list(plain))
        return type(owner, (SimpleNamespace,), {n.name: self.names[n.name] for n in plain})

    def fields(self, path: str, owner: str) -> list[str]:
        """Returns the fields of a message."""
        (found,) = self.find(path, owner)
        return sorted(ast.unparse(n.target) for n in found.body if isinstance(n, ast.AnnAssign))

    def keys(self, path: str, function: str) -> list[str]:
        """Returns the literal keys that a function puts into dictionaries."""
        keys: list[ast.expr | None] = []
        for node in ast.walk(*self.find(path, function)):
            if isinstance(node, ast.Dict):
                keys += node.keys
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                keys.append(node.slice)
        return sorted({str(key.value) for key in keys if isinstance(key, ast.Constant)})


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


@dataclasses.dataclass(frozen=True)
class Side:
    tp: int
    pcp: int = 1
    dcp: int = 1
    pp: int = 1
    block: int = 16
    layout: str = ""

    def __str__(self) -> str:
        return " ".join(f"{k}={v}" for k, v in dataclasses.asdict(self).items() if v not in (1, ""))


def model(heads: int) -> str:
    """Zero heads stand for MLA."""
    return f"heads={heads}" if heads else "mla"


def each_rank(consumer: Side, sources: Callable[[int], list[int]]) -> Sources:
    return [sources(rank) for rank in range(consumer.tp)]
