"""What the registry answers. Field names are those of the REST API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .engine import Cordon, Drain, Mismatch, Rank, Summary, Worker


@dataclass(frozen=True, kw_only=True)
class Registered:
    engine: Summary
    ttl_seconds: int


@dataclass(frozen=True, kw_only=True)
class Renewed:
    ttl_seconds: int
    seq: int = 0
    drain: Drain | None = None
    cordon: Cordon | None = None


@dataclass(frozen=True, kw_only=True)
class Listing:
    engines: tuple[Summary, ...] = ()
    settled: bool


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """One boot at one version, with its workers in rank order."""

    engine: Summary
    workers: tuple[Worker, ...] = ()
    etag: str = ""
    settled: bool = True
    stale: bool = False
    """The replica had lost etcd, and answered from memory."""


@dataclass(frozen=True)
class LookupRequest:
    """One of many lookups in one request."""

    name: str
    dp: int | None = None
    boot_id: str | None = None
    version: str | None = None


@dataclass(frozen=True, kw_only=True)
class LinkedWorker(Worker):
    """A peer's worker, with what the asker does with it."""

    action: str
    """Either "transfer", or "notify" for a worker that sends nothing but must be told."""
    layers: tuple[int, ...] = ()
    """The half-open range (from, to)."""
    links: int = 0
    """The number of links that this worker has, which is the completions that it waits for."""
    per_request: bool = False
    """The connector picks one of several replicas for each request, and this is one of them."""
    candidates: tuple[Rank, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Handshake(Lookup):
    """One worker's share of a plan, with its peers' data."""

    workers: tuple[LinkedWorker, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Link:
    producer: Rank
    consumer: Rank
    action: str
    layers: tuple[int, ...] = ()
    per_request: bool = False
    candidates: tuple[Rank, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Plan:
    verdict: str
    """One of "pairs", "doubtful" and "fails". Only the last refuses the pair."""
    compatible: bool
    """The links are known."""
    reasons: tuple[Mismatch, ...] = ()
    """Why they are not: the failures, or else the doubts that leave them unknown."""
    doubts: tuple[Mismatch, ...] = ()
    unchecked: tuple[str, ...] = ()
    """The fields, such as "kv.block_size", that the connector's rules need and a side did not give."""
    links: tuple[Link, ...] = ()
    truncated: bool = False


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Ready engines of which no prefill fails with any decode."""

    id: str
    model: str
    revision: str = ""
    weights: str = ""
    connector: str = "generic"
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    """Sorted names. An engine whose role is "both" is in each."""
    warnings: tuple[Mismatch, ...] = ()
    """The doubts about pairs in the pool."""


@dataclass(frozen=True, kw_only=True)
class Unpaired:
    """A ready engine that no pool can take."""

    name: str
    role: str
    model: str
    revision: str = ""
    weights: str = ""
    against: str = ""
    """The engine that the reasons are about. It is empty for the reason "no_partner"."""
    reasons: tuple[Mismatch, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Pools:
    """Each ready engine is in one pool, or is unpaired."""

    pools: tuple[Pool, ...] = ()
    unpaired: tuple[Unpaired, ...] = ()
    settled: bool = True
    """If false, live engines may be missing."""


@dataclass(frozen=True, kw_only=True)
class Boot:
    """One run of an engine, from start to end, in the name's history."""

    boot_id: str
    generation: int
    hosts: tuple[str, ...] = ()
    engine_ids: tuple[str, ...] = ()
    started_at: str = ""
    ended_at: str = ""
    reason: str = ""
    superseded_by: str = ""
    revision: str = ""
    """The model's."""
    exit_code: int | None = None
    """As a shell gives it, where an agent saw the process end."""
    signal: str = ""
    evicted_at: str = ""
    """Set if the boot had expired before it was evicted. ended_at is then when it expired."""


@dataclass(frozen=True, kw_only=True)
class RankStatus:
    """A worker without its memory, and the health of its lease."""

    rank: Rank
    host: str
    ports: Mapping[str, int] = field(default_factory=dict)
    engine_id: str = ""
    ready: bool = True
    ttl_seconds: int = 0
    remaining_seconds: int | None = None


@dataclass(frozen=True, kw_only=True)
class Event:
    """One event of a watch."""

    kind: str
    """One of "snapshot", "engine", "down" and "bookmark"."""
    engines: tuple[Summary, ...] = ()
    """Every engine in a snapshot, one in "engine" and "down", none in a bookmark."""
    settled: bool | None = None
    """Given by snapshots and bookmarks."""


@dataclass(frozen=True, kw_only=True)
class Leg:
    """What a router does to a request before it sends it to one engine."""

    name: str
    boot_id: str
    endpoint: str = ""
    dp: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Mapping[str, Any] = field(default_factory=dict)
    remove: tuple[str, ...] = ()
    forward: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """The two legs of one request."""

    transfer_id: str
    order: str
    """One of "sequential", "concurrent" and "consumer_first"."""
    producer: Leg
    consumer: Leg


@dataclass(frozen=True, kw_only=True)
class Imported:
    changed: int = 0
    unchanged: int = 0
    notes: tuple[str, ...] = ()
