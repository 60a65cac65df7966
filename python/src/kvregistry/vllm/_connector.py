"""The NIXL plug-in as a class that a command line names. What does not fit stops the start."""

import contextlib
import logging
from typing import Any

import vllm

from ..client import Client
from ..plugins import log_through
from . import _hooks

with _hooks.reading(vllm.__version__):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlConnector as StockConnector

    from ..plugins.nixl.connector import Plugin, check_classes

_log = logging.getLogger("kvregistry")


class NixlConnector(Plugin, StockConnector):  # type: ignore[misc]
    """The stock pull connector, which also registers its engine and follows its peers.

    It keeps the stock name because vLLM's own start-up checks look for it.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        log_through("vllm")
        with self._starting():
            check_classes(StockConnector)
        Client()  # A wrong connection setting stops the start now, and not after the warm-up.
        super().__init__(vllm_config, role, kv_cache_config)
        if self.connector_worker is None and not _hooks.is_tested(vllm.__version__):
            _log.warning("kvregistry.vllm was not tested with vLLM %s, whose hooks look right", vllm.__version__)

    def _starting(self) -> contextlib.AbstractContextManager[None]:
        return _hooks.reading(vllm.__version__)
