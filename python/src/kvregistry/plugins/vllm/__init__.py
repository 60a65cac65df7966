"""The entry point in vllm.general_plugins, which vLLM calls in the API server, each engine core and each worker."""

import functools
import importlib
from typing import Any

from .. import activate, log_through

# The kv_connector of a --kv-transfer-config, and the module of this package that extends it, which is also its row in
# versions.TESTED. The module has extend(stock: type) -> type, which checks the hooks of the stock class and returns a
# subclass under the same name. If importing the module or that call raises, the engine gets the stock class.
CONNECTORS = {
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "MooncakeConnector": "mooncake",
    "MooncakeConnectorV1": "ascend",
    "MooncakeLayerwiseConnector": "ascend_layerwise",
    "FlagCXConnector": "flagcx",
    "FlagcxConnector": "flagcx",
}
# With another transfer_mode a connector speaks another protocol, which has no plug-in.
_TRANSFER_MODES = {"NixlConnector": "pull", "MooncakeConnector": "request"}


def register() -> None:
    """Has vLLM's factory give our subclass of a stock connector.

    It wraps the lookup and leaves the factory's table alone, since other plug-ins may add their connectors later.
    """
    if not activate():
        return
    import vllm

    from ..core import hooks, versions

    what = f"vLLM {vllm.__version__}"
    with hooks.or_stock(what) as changes:
        log_through("vllm")
        versions.require_any("vllm")
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        from . import launch

        launch.install(what, changes)
        hooks.require(KVConnectorFactory, hooks.Hooks(methods={"get_connector_class": ("kv_transfer_config",)}))
        stock_lookup = KVConnectorFactory.get_connector_class

        def get_connector_class(kv_transfer_config: Any, *args: Any, **kwargs: Any) -> Any:
            stock = stock_lookup(kv_transfer_config, *args, **kwargs)
            name = kv_transfer_config.kv_connector
            if name not in CONNECTORS or stock.__module__.startswith("kvregistry."):
                return stock
            mode = _TRANSFER_MODES.get(name)
            if mode and kv_transfer_config.kv_connector_extra_config.get("transfer_mode", mode) != mode:
                return stock
            return _extended(name, stock)

        changes.set(KVConnectorFactory, "get_connector_class", staticmethod(get_connector_class))


def describe(connector: str) -> str:
    """Names a connector for hooks.or_stock."""
    import vllm

    return f"{connector} of vLLM {vllm.__version__}"


@functools.cache
def _extended(name: str, stock: type) -> Any:
    from ..core import hooks, versions

    with hooks.or_stock(describe(name)):
        versions.require(CONNECTORS[name])
        return importlib.import_module(f".{CONNECTORS[name]}", __package__).extend(stock)
    return stock
