"""Stops the start on a vLLM that the connector does not fit."""

import contextlib
from collections.abc import Iterator

from ..plugins.hooks import HooksDiffer

TESTED = ("0.32", "0.33", "0.34", "0.35")


class UnsupportedVllm(RuntimeError):
    """The installed vLLM lacks something that the connector relies on."""

    def __init__(self, version: str, problem: str) -> None:
        super().__init__(
            f"kvregistry.vllm does not fit vLLM {version}: {problem}. It was tested with vLLM {TESTED[0]} to "
            f"{TESTED[-1]}. Install one of those, or remove kv_connector_module_path to run the stock NixlConnector."
        )


@contextlib.contextmanager
def reading(version: str) -> Iterator[None]:
    """Wraps start-up code that reads vLLM's configuration, where an absent field means a vLLM that does not fit."""
    try:
        yield
    except (AttributeError, ImportError, HooksDiffer) as error:
        raise UnsupportedVllm(version, str(error)) from error


def is_tested(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in TESTED
