"""NIXL and Mooncake behind one small interface, for host memory over TCP."""

import os
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvregistry import Worker


class Span(NamedTuple):
    local: int
    remote: int
    size: int


class TransferEngine(Protocol):
    ports: dict[str, int]
    payload: bytes

    def read(self, peer: Worker, spans: Sequence[Span]) -> None: ...

    def forget(self, peer: Worker) -> None: ...


class Nixl:
    """A NIXL agent. Its metadata, which holds its UCX address and memory keys, travels as the worker's payload."""

    def __init__(self, name: str, host: str, address: int, size: int) -> None:
        os.environ.setdefault("UCX_TLS", "tcp,self")
        if host == "127.0.0.1":
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        import nixl

        self._agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=["UCX"]))
        self._agent.register_memory([(address, size, 0, "")], "DRAM")
        self._loaded: dict[bytes, str] = {}
        self.payload: bytes = self._agent.get_agent_metadata()
        # A worker must name a port. vLLM serves the payload on this one; here it is only reserved.
        self._side_channel = socket.socket()
        self._side_channel.bind((host, 0))
        self.ports = {"side_channel": self._side_channel.getsockname()[1]}

    def read(self, peer: Worker, spans: Sequence[Span]) -> None:
        agent = self._agent
        # NIXL removes an agent by itself after a failed read.
        if peer.payload not in self._loaded or not agent.check_remote_metadata(self._loaded[peer.payload]):
            self._loaded[peer.payload] = agent.add_remote_agent(peer.payload)
        handle = agent.initialize_xfer(
            "READ",
            agent.get_xfer_descs([(span.local, span.size, 0) for span in spans], "DRAM"),
            agent.get_xfer_descs([(span.remote, span.size, 0) for span in spans], "DRAM"),
            self._loaded[peer.payload],
        )
        try:
            state, deadline = agent.transfer(handle), time.monotonic() + 30
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(0.001)
                state = agent.check_xfer_state(handle)
        finally:
            agent.release_xfer_handle(handle)
        if state != "DONE":
            raise OSError(f"reading from {peer.engine_id} {peer.rank} ended as {state}")

    def forget(self, peer: Worker) -> None:
        # NIXL refuses new metadata under a name that it knows.
        name = self._loaded.pop(peer.payload, None)
        if name is not None and self._agent.check_remote_metadata(name):
            self._agent.remove_remote_agent(name)


class Mooncake:
    """A Mooncake engine without a metadata server. Peers reach it at the RPC port that it picks."""

    def __init__(self, name: str, host: str, address: int, size: int) -> None:
        os.environ.setdefault("MC_FORCE_TCP", "1")
        os.environ.setdefault("MC_TCP_BIND_ADDRESS", host)
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        if self._engine.initialize(host, "P2PHANDSHAKE", "tcp", "") or self._engine.register_memory(address, size):
            raise OSError(f"the Mooncake engine of {name} did not start")
        self.ports = {"rpc": self._engine.get_rpc_port()}
        self.payload = b""

    def read(self, peer: Worker, spans: Sequence[Span]) -> None:
        segment = f"{peer.host}:{peer.ports['rpc']}"
        local, remote, sizes = map(list, zip(*spans, strict=True))
        status = self._engine.batch_transfer_sync_read(segment, local, remote, sizes)
        if status:
            raise OSError(f"reading from {segment} ended with status {status}")

    def forget(self, peer: Worker) -> None:
        """Mooncake has no call to drop a peer. It caches by host and port, and each boot draws a new port."""


ENGINES: dict[str, type[Nixl] | type[Mooncake]] = {"nixl": Nixl, "mooncake": Mooncake}
