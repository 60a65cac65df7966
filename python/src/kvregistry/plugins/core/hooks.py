"""Checks and changes the private parts of an engine, and leaves it as stock if any of that fails."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from . import publisher
from .versions import Untested

_log = logging.getLogger("kvregistry")


@dataclass(frozen=True)
class Hooks:
    """What one of the engine's classes, objects or modules must have."""

    methods: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The leading parameters of each. Any that follow are passed on untouched."""
    attributes: tuple[str, ...] = ()


class HooksDiffer(RuntimeError):
    """The installed engine lacks something that a plug-in relies on."""


def require(target: object, hooks: Hooks) -> None:
    """Raises HooksDiffer with every way in which an object, or a class's methods or fields, differ."""
    owner = getattr(target, "__name__", type(target).__name__)
    fields = getattr(target, "__dataclass_fields__", ())
    problems = [
        f"{owner}.{name} is missing" for name in hooks.attributes if not hasattr(target, name) and name not in fields
    ]
    for name, wanted in hooks.methods.items():
        method = getattr(target, name, None)
        if not callable(method):
            problems.append(f"{owner}.{name}() is missing")
            continue
        taken = tuple(p for p in inspect.signature(method).parameters if p != "self")
        if taken[: len(wanted)] != wanted:
            problems.append(f"{owner}.{name} takes ({', '.join(taken)}), not ({', '.join(wanted)})")
    if problems:
        raise HooksDiffer("; ".join(problems))


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class Changes(contextlib.ExitStack):
    """What a plug-in has done to its engine. close() undoes it all, the last first."""

    def set(self, target: object, name: str, value: object) -> None:
        own = dict(vars(target))
        setattr(target, name, value)
        if name in own:
            self.callback(setattr, target, name, own[name])
        else:
            self.callback(delattr, target, name)

    def wrap(self, target: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method of an object. The wrapper gets the stock one before the call's arguments."""
        self.set(target, method, functools.partial(wrapper, getattr(target, method)))

    def own(self, resource: C) -> C:
        self.callback(resource.close)
        return resource


@contextlib.contextmanager
def or_stock(what: str) -> Iterator[Changes]:
    """Wraps a plug-in's start-up code. Any exception ends the block and undoes its changes, and the engine goes on.

    what names the connector and the engine's version. The cause goes to the log, and into the engine's warnings in
    the registry. Keep calls to the engine's own start-up outside the block, so that its errors still stop it.
    """
    changes = Changes()
    try:
        yield changes
    except Exception as error:
        changes.close()
        text = f"kvregistry's plug-in is off, and {what} runs as stock: {error}"
        _log.warning("%s", text, exc_info=not isinstance(error, Untested | HooksDiffer | ValueError))
        try:
            publisher.warn(text)
        except Exception as failure:
            _log.warning("the registry is not told of that: %s", failure)
