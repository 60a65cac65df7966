"""Repairs objects in a forked child, which has none of the parent's threads but all its locks and sockets."""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def _after_fork(self) -> None: ...


_tracked: "weakref.WeakSet[Forkable]" = weakref.WeakSet()


def track(value: Forkable) -> None:
    _tracked.add(value)


def _repair() -> None:
    for value in list(_tracked):
        value._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair)
