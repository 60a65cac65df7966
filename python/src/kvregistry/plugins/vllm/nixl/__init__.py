"""The plug-in for vLLM's NixlConnector in pull mode. Its modules import without vLLM, except for connector."""

from typing import Any


def extend(stock: type) -> Any:
    from .connector import Plugin, check_classes

    check_classes(stock)
    return type(stock.__name__, (Plugin, stock), {"__module__": __name__})
