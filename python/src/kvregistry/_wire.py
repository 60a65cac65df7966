"""Converts between the package's dataclasses and the API's JSON."""

import base64
import dataclasses
import functools
import json
import operator
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


def decode(cls: type[T], data: Any) -> T:
    """Builds a dataclass from parsed JSON, ignoring fields that it does not know.

    Raises TypeError or ValueError for JSON of another shape.
    """
    kind: Any = cls
    value: T = _decoder(kind)(data)
    return value


def encode(value: Any) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":"), allow_nan=False).encode()


def fields(value: Any, cls: Any = None) -> dict[str, Any]:
    """Returns the fields that are not None, of cls alone if it is a base of the value's class."""
    pairs = ((f.name, getattr(value, f.name)) for f in dataclasses.fields(cls or value))
    return {name: item for name, item in pairs if item is not None}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return fields(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__index__"):  # such as numpy's integers
        return operator.index(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        parse: Callable[[Any], Any] = args[1]
        return parse
    if origin is types.UnionType:  # X | None; a null never gets this far
        return _decoder(args[0])
    if origin is tuple:
        item = _decoder(args[0])
        return lambda data: tuple(map(item, _expect(list, data)))
    if kind is bytes:
        return base64.b64decode
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        parts = {name: _decoder(hint) for name, hint in get_type_hints(kind, include_extras=True).items()}
        return lambda data: kind(
            **{name: parts[name](v) for name, v in _expect(dict, data).items() if name in parts and v is not None}
        )
    return functools.partial(_expect, origin or kind)


def _expect(kind: type, data: Any) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"want {kind.__name__}, got {type(data).__name__}")
    return data
