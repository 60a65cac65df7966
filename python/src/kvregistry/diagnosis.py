"""What the registry tells operators: what is wrong, what has happened, and which engine a text stands for."""

from dataclasses import dataclass

from .replies import Boot


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong now."""

    code: str
    severity: str
    """One of "critical", "warning" and "info"."""
    detail: str
    advice: str
    namespace: str = ""
    """Empty for a finding about the registry itself."""
    engines: tuple[str, ...] = ()
    model: str = ""
    revision: str = ""
    producer: str = ""
    consumer: str = ""
    """With producer, a pair that shows the problem."""
    router: str = ""
    """Set where the finding comes from a feed's report."""
    since: str = ""


@dataclass(frozen=True, kw_only=True)
class Restart:
    """How often an engine has restarted in the last hour."""

    engine: str
    times: int
    last_at: str
    after: str = ""
    namespace: str = ""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """How far a model's engines have gone over to the revision, weights or engine version that came in last."""

    namespace: str
    model: str
    release: str
    engines: int
    updated: int
    ready: int
    """Counts the updated engines that are ready."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    findings: tuple[Finding, ...] = ()
    """The gravest first."""
    restarts: tuple[Restart, ...] = ()
    rollouts: tuple[Rollout, ...] = ()
    settled: bool = True
    """If false, live engines may look absent, incomplete or expired."""


@dataclass(frozen=True, kw_only=True)
class FleetEvent:
    """One thing that happened in a namespace. Unlike the events of a watch, it is stored."""

    at: str
    kind: str
    until: str = ""
    """The end of an outage."""
    engine: str = ""
    boot_id: str = ""
    router: str = ""
    engines: tuple[str, ...] = ()
    """With router, those that a feed has held, released or switched."""
    hosts: tuple[str, ...] = ()
    revision: str = ""
    restart: bool = False
    reason: str = ""
    by: str = ""
    sticky: bool = False
    exit_code: int | None = None
    signal: str = ""


@dataclass(frozen=True, kw_only=True)
class EventGap:
    """A time of which events are missing."""

    cause: str
    """Either "age" or "room"."""
    until: str
    since: str = ""
    engine: str = ""
    """Set if only that engine's are missing."""


@dataclass(frozen=True, kw_only=True)
class FleetEvents:
    """One page of events."""

    events: tuple[FleetEvent, ...] = ()
    cursor: str = ""
    """Asks any replica for what comes after this page, now or later."""
    more: bool = False
    kept_since: str = ""
    gaps: tuple[EventGap, ...] = ()


@dataclass(frozen=True, kw_only=True)
class EngineMatch:
    """An engine that a text stands for."""

    namespace: str
    name: str
    by: str
    """What the text is, such as "engine_id" or "address"."""
    role: str = ""
    earlier_boot: Boot | None = None


@dataclass(frozen=True, kw_only=True)
class EngineMatches:
    matches: tuple[EngineMatch, ...] = ()
    truncated: bool = False
