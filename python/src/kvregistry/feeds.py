"""What feeds say of their routers."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class FeedSelector:
    """Which engines a feed takes. An empty field selects all."""

    role: str = ""
    model: str = ""
    revision: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RouterModel:
    """One model's workers in a router."""

    model: str = ""
    """Empty for workers that were added by hand, and that the registry does not know."""
    prefill: int = 0
    decode: int = 0
    both: int = 0
    adding: int = 0
    engines: tuple[str, ...] = ()
    """Up to 256 names for a whole report."""


@dataclass(frozen=True, kw_only=True)
class FeedEngine:
    """An engine that is not fed as it should be, and why."""

    name: str
    status: str
    """One of "failed", "stuck", "refused", "mismatched", "held" and "waiting"."""
    boot_id: str = ""
    against: str = ""
    """The worker that a held engine cannot be with, or that a failed one was tried with."""
    leg: str = ""
    reason: str = ""
    since: str | None = None


@dataclass(frozen=True, kw_only=True)
class PoolSwitch:
    """A feed's change from one pool to another."""

    number: int
    old: tuple[str, ...] = ()
    new: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FeedReport:
    """What a feed says of its router."""

    kind: str
    router: str
    host: str = ""
    selector: FeedSelector = field(default_factory=FeedSelector)
    ttl_seconds: int = 10
    error: str = ""
    """Why the feed cannot read the router. The rest is then what it last saw."""
    no_watch: bool = False
    mixes_models: bool = False
    wanted_model: str = ""
    models: tuple[RouterModel, ...] = ()
    engines: tuple[FeedEngine, ...] = ()
    omitted: int = 0
    problems: tuple[str, ...] = ()
    switch: PoolSwitch | None = None


@dataclass(frozen=True, kw_only=True)
class Feed:
    """One feed process, with its last report."""

    namespace: str
    id: str
    name: str
    """What findings and events call the router."""
    state: str
    """One of "live", "unconfirmed" and "lost"."""
    started_at: str
    changed_at: str
    report: FeedReport
    lost_at: str = ""
    by: str = ""
