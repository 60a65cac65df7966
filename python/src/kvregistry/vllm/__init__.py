"""vLLM's NixlConnector, registered in kvregistry. vLLM loads it through kv_connector_module_path."""

from typing import Any


# Loaded on demand, so that the rest of this package imports without vLLM.
def __getattr__(name: str) -> Any:
    if name != "NixlConnector":
        raise AttributeError(f"{__name__} has no {name}: its connector is NixlConnector")
    from ._connector import NixlConnector

    return NixlConnector
