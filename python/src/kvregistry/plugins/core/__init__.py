"""What the plug-ins of all connectors share.

A connector's module holds only what is special to it, and takes the rest from these:

    versions     the releases on which each plug-in may run
    settings     the plug-in's limits and, without an agent, the engine's name and endpoint
    agent        the agent's socket, which takes ranks and warnings and tells the boot
    hooks        checks the engine's private methods, changes them, and undoes that if start-up fails
    publisher    gives ranks to the agent, or without one registers them
    peers        gives, refuses and drops peers, and connects to them ahead
    unreachable  tells the agent of the peers whose handshake keeps failing

After a rank has registered its KV memory, a module does this:

    with hooks.or_stock("ExampleConnector") as changes:
        hooks.require(worker, WORKER_HOOKS)
        peers = changes.own(Peers(settings, side="consumer", rank=rank, by="engine_id", drop=forget, connect=remember))
        changes.wrap(worker, "load", checked_load)
        changes.own(publisher_of(settings, spec, [Worker(rank=rank, host=..., ports=...)])).start()

It then calls peers.get or peers.fetch where the connector first meets a peer, and peers.check for each request. At
shutdown it closes changes.

Start-up is all or nothing. In one process, or_stock undoes the changes. Across processes, a rank publishes last, and
Peers does nothing until the registry has every rank of the boot.
"""
