"""Plug-ins that put the registry behind an engine's stock KV connector.

vllm and sglang are the engines' entry points, and core has what they share. An entry point imports nothing of core or
of its engine unless activate() is true.
"""

import logging
import os
import uuid
from collections.abc import Mapping

_log = logging.getLogger("kvregistry")

AGENT = "KVREGISTRY_AGENT"
DRIVER_AGENT = "KVREGISTRY_DRIVER_AGENT"
"""The socket of the process that has started a Ray actor. It counts if the actor's node has named no agent."""


def agent_path(environ: Mapping[str, str] = os.environ) -> str:
    """Returns the path of the agent's socket, or "" without an agent."""
    return environ.get(AGENT) or environ.get(DRIVER_AGENT, "")


def switch() -> str:
    """Returns the value of KVREGISTRY_PLUGINS."""
    return os.environ.get("KVREGISTRY_PLUGINS", "").strip().lower() or "off"


def activate() -> bool:
    """Reports whether KVREGISTRY_PLUGINS asks for the plug-ins. An entry point calls it first.

    Without an agent, the engine's first process makes the boot id here, and those that it starts inherit it.
    """
    if switch() not in ("on", "force"):
        if switch() != "off":
            _log.warning("KVREGISTRY_PLUGINS is %r: want on, off or force. The plug-ins stay off", switch())
        return False
    if not agent_path() and not os.environ.get("KVREGISTRY_BOOT_ID", "").strip():
        os.environ["KVREGISTRY_BOOT_ID"] = str(uuid.uuid4())
    return True


def log_through(engine_logger: str) -> None:
    """Borrows the handlers of an engine that configures only its own logger, which would leave ours silent."""
    theirs = logging.getLogger(engine_logger)
    if not logging.getLogger().handlers and all(isinstance(h, logging.NullHandler) for h in _log.handlers):
        _log.setLevel(theirs.level)
        for handler in theirs.handlers:
            _log.addHandler(handler)
