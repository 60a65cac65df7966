"""Plug-ins that put the registry behind an engine's stock KV connector. Each connector has one module here.

A connector's module holds only what is special to it, and takes the rest from these:

    settings     the engine's name, endpoint and limits, from the environment that the agent gives
    hooks        checks the engine's private methods, and leaves the engine as stock if they differ
    publisher    registers ranks under the agent's boot
    peers        gives, refuses and drops peers, and connects to them ahead
    vllm         vLLM's entry point, with the table of connectors
    vllm_config  the settings and the spec that a VllmConfig declares

After a rank has registered its KV memory, a module does this:

    with hooks.or_stock("ExampleConnector"):
        hooks.require(worker, WORKER_HOOKS)  # before anything is changed
        publisher = Publisher(Client(), settings, spec, [Worker(rank=rank, host=..., ports=..., kv_base_addrs=...)])
        peers = Peers(settings, side="consumer", rank=rank, by="engine_id", drop=forget, connect=remember)

It then calls peers.get or peers.fetch where the connector first meets a peer, and peers.check for each request. At
shutdown it closes both. An entry point imports none of this, and nothing of its engine, unless activate() is true.
"""

import logging
import os
import uuid

_log = logging.getLogger("kvregistry")


def activate() -> bool:
    """Reports whether KVREGISTRY_PLUGINS asks for the plug-ins. An entry point calls it first.

    Without an agent, the engine's first process makes the boot id here, and those that it starts inherit it.
    """
    switch = os.environ.get("KVREGISTRY_PLUGINS", "").strip().lower()
    if switch not in ("", "on", "off"):
        _log.warning("KVREGISTRY_PLUGINS is %r: want on or off. The plug-ins stay off", switch)
    if switch == "on" and not os.environ.get("KVREGISTRY_BOOT_ID", "").strip():
        os.environ["KVREGISTRY_BOOT_ID"] = str(uuid.uuid4())
    return switch == "on"


def log_through(engine_logger: str) -> None:
    """Borrows the handlers of an engine that configures only its own logger, which would leave ours silent."""
    theirs = logging.getLogger(engine_logger)
    if not logging.getLogger().handlers and all(isinstance(h, logging.NullHandler) for h in _log.handlers):
        _log.setLevel(theirs.level)
        for handler in theirs.handlers:
            _log.addHandler(handler)
