"""Engines, boots and workers as values. Field names are those of the REST API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any


def _addresses(data: Sequence[Any]) -> tuple[int, ...]:
    return tuple(int(address, 0) if isinstance(address, str) else address for address in data)


@dataclass(frozen=True, order=True)
class Rank:
    """A worker's place in its engine."""

    dp: int = 0
    pp: int = 0
    tp: int = 0
    pcp: int = 0


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """An engine's sizes."""

    dp: int = 1
    pp: int = 1
    tp: int = 1
    pcp: int = 1
    dcp: int = 1
    pp_layers: tuple[int, ...] = ()
    """Layers per stage, where they are not vLLM's default split."""
    dp_offset: int = 0
    """The first DP rank of an engine that is part of a larger server."""


@dataclass(frozen=True)
class Model:
    """The weights. An empty, zero or None field is "not given"."""

    name: str
    revision: str = ""
    layers: int = 0
    kv_heads: int = 0
    mla: bool | None = None
    hybrid: bool | None = None
    """The model has state-space or linear-attention layers."""
    weights: str = ""
    """A digest of the checkpoint, as METHOD:DIGEST. Only digests of one method can be compared."""
    context_length: int = 0
    """The most tokens that the engine takes in one request."""


@dataclass(frozen=True, kw_only=True)
class KV:
    """The cache's format. An empty or zero field is "not given"."""

    dtype: str = ""
    block_size: int = 0
    layout: str = ""
    hash: str = ""
    fabric: str = ""
    """The transfer network, such as an RDMA or NVLink domain."""
    dtype_setting: str = ""
    """--kv-cache-dtype as the engine spells it, auto included."""
    transfer_backend: str = ""
    """SGLang's transfer backend."""
    engine_version: str = ""
    """The version of vLLM or SGLang."""
    model_path: str = ""
    """The repository id or folder that the engine loads."""
    model_dtype: str = ""
    """The dtype that the model computes in."""
    attention_backend: str = ""
    """vLLM's attention backend."""
    draft: str = ""
    """The speculative method that the peer must share, or none."""
    draft_model: str = ""
    """The repository id or folder of that method's draft model, then @ and its revision if one was given."""
    hybrid_manager: bool | None = None
    """Whether vLLM's hybrid KV cache manager is on."""
    sliding_window_dtype: str = ""
    """vLLM's cache dtype for sliding-window layers if they have their own, or none."""
    transfer_mode: str = ""
    """The transfer_mode of vLLM's MooncakeConnector: request or layerwise."""


@dataclass(frozen=True)
class HostPort:
    """A server's address. An IPv6 host has no brackets."""

    host: str
    port: int


@dataclass(frozen=True, kw_only=True)
class KVEventSource:
    """Where one DP rank publishes the blocks that enter and leave its cache."""

    endpoint: str
    """The ZMQ PUB socket, as tcp://HOST:PORT with a host that others can dial."""
    dp: int = 0
    replay_endpoint: str = ""
    topic: str = ""
    block_size: int = 0
    """The tokens in an event's block, which may differ from kv.block_size."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Describes a boot. It is fixed for the boot's life, and all its processes send the same one."""

    role: str
    model: Model
    connector: str = "generic"
    endpoint: str = ""
    kv: KV = KV()
    parallel: Parallel = Parallel()
    labels: Mapping[str, str] = field(default_factory=dict)
    bootstrap: HostPort | None = None
    kv_events: tuple[KVEventSource, ...] = ()
    workerless: bool = False
    features: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One rank of a boot, with all that a peer needs to reach its memory."""

    host: str
    ports: Mapping[str, int]
    rank: Rank = Rank()
    engine_id: str = ""
    kv_base_addrs: Annotated[tuple[int, ...], _addresses] = ()
    block_lens: tuple[int, ...] = ()
    payload: bytes = field(default=b"", repr=False)
    memory_epoch: int = 0
    """Raise it when memory is registered again, so that peers notice even at the same addresses."""


@dataclass(frozen=True, kw_only=True)
class Replica:
    """The first worker of one DP rank."""

    dp: int
    host: str
    ports: Mapping[str, int] = field(default_factory=dict)
    engine_id: str = ""


@dataclass(frozen=True, kw_only=True)
class Drain:
    """A standing request not to route to an engine."""

    reason: str = ""
    sticky: bool = False
    by: str = ""
    at: str = ""


@dataclass(frozen=True, kw_only=True)
class Cordon:
    """A standing request not to route to any engine on a host."""

    host: str
    reason: str = ""
    by: str = ""
    at: str = ""


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine that a boot runs on."""

    name: str
    rank: int = 0
    addresses: tuple[str, ...] = ()
    port: int = 0
    side_channels: tuple[HostPort, ...] = ()
    lost: bool = False
    """The boot lives, and this node has no lease."""


@dataclass(frozen=True, kw_only=True)
class Summary(Spec):
    """What routers see of a boot: its spec and state, without addresses or payloads."""

    name: str
    boot_id: str
    state: str
    namespace: str = ""
    generation: int = 0
    version: str = ""
    reason: str = ""
    superseded_by: str = ""
    missing: tuple[Rank, ...] = ()
    warnings: tuple[str, ...] = ()
    started_at: str = ""
    drain: Drain | None = None
    cordon: Cordon | None = None
    """Set, in any state, while one of the engine's hosts is cordoned."""
    work: str = ""
    """Under a drain or a cordon, "busy" or "idle", if an agent watches the engine's work."""
    endpoint_holder: str = ""
    """The engine that has taken this one's endpoint."""
    provisional: bool = False
    """The spec is only what is known so far. Its role and its model's name may be empty."""
    replicas: tuple[Replica, ...] = ()
    hosts: tuple[str, ...] = ()
    nodes: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Mismatch:
    """One reason why two engines cannot pair."""

    code: str
    detail: str
