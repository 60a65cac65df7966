"""Plug-ins that put the registry behind an engine's stock KV connector. Each connector has one module here.

A connector's module holds only what is special to it, and takes the rest from these:

    versions     the releases on which each plug-in may run
    settings     the engine's name, endpoint and limits, from the environment that the agent gives
    agent        what only the agent knows: the digest of the weights
    hooks        checks the engine's private methods, changes them, and undoes that if start-up fails
    publisher    registers ranks under the agent's boot
    peers        gives, refuses and drops peers, and connects to them ahead
    vllm         vLLM's entry point, with the table of connectors
    vllm_config  the settings and the spec that a VllmConfig declares

After a rank has registered its KV memory, a module does this:

    with hooks.or_stock("ExampleConnector") as changes:
        hooks.require(worker, WORKER_HOOKS)
        peers = changes.own(Peers(settings, side="consumer", rank=rank, by="engine_id", drop=forget, connect=remember))
        changes.wrap(worker, "load", checked_load)
        changes.own(Publisher(Client(), settings, spec, [Worker(rank=rank, host=..., ports=...)])).start()

It then calls peers.get or peers.fetch where the connector first meets a peer, and peers.check for each request. At
shutdown it closes changes. An entry point imports none of this, and nothing of its engine, unless activate() is true.

Start-up is all or nothing. In one process, or_stock undoes the changes. Across processes, a rank publishes last, and
Peers does nothing until the registry has every rank of the boot.
"""

import logging
import os
import uuid

_log = logging.getLogger("kvregistry")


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
    if not os.environ.get("KVREGISTRY_BOOT_ID", "").strip():
        os.environ["KVREGISTRY_BOOT_ID"] = str(uuid.uuid4())
    return True


def log_through(engine_logger: str) -> None:
    """Borrows the handlers of an engine that configures only its own logger, which would leave ours silent."""
    theirs = logging.getLogger(engine_logger)
    if not logging.getLogger().handlers and all(isinstance(h, logging.NullHandler) for h in _log.handlers):
        _log.setLevel(theirs.level)
        for handler in theirs.handlers:
            _log.addHandler(handler)
