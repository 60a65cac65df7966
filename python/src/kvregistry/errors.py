"""One exception for each of the registry's error codes."""

from collections.abc import Mapping
from typing import Any

from ._wire import decode
from .engine import Mismatch, Rank


class RegistryError(Exception):
    """A refusal by the registry, or a failure to reach it. A code that this package does not know comes as this."""

    code = "unknown"
    retry_after = 0.0
    """Seconds that the registry asked the caller to wait."""
    settled = True
    """False when live engines may look absent, incomplete or expired."""
    stale = False
    """True when no replica could reach etcd, and one answered from memory."""
    limit = ""
    """The server's flag, without its dashes, whose limit caused the refusal."""

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class Invalid(RegistryError, ValueError):
    """A field, parameter or setting is wrong."""

    code = "invalid"


class Unauthenticated(RegistryError):
    """The token is missing or unknown."""

    code = "unauthenticated"


class Forbidden(RegistryError):
    """The token may not do this."""

    code = "forbidden"


class NotFound(RegistryError):
    """The registry does not know the engine."""

    code = "not_found"


class LeaseNotFound(RegistryError):
    """The lease is gone: register again."""

    code = "lease_not_found"


class Superseded(RegistryError):
    """A later boot has taken the name."""

    code = "superseded"
    current_boot_id = ""


class VersionChanged(RegistryError):
    """The boot has registered other memory since."""

    code = "version_changed"


class Incomplete(RegistryError):
    """Some of the engine's ranks are absent."""

    code = "incomplete"
    missing: tuple[Rank, ...] = ()


class RankConflict(RegistryError):
    """Another live lease holds the rank. Worth retrying."""

    code = "rank_conflict"


class SpecConflict(RegistryError):
    """Two processes of one boot sent different specs."""

    code = "spec_conflict"


class NotRoutable(RegistryError):
    """The engine is not ready for requests."""

    code = "not_routable"


class Down(RegistryError):
    """The boot is over, or with the reason "expired", out of touch."""

    code = "down"
    reason = ""


class TooLarge(RegistryError):
    """The request is over one of the registry's limits."""

    code = "too_large"


class Incompatible(RegistryError):
    """The two engines cannot pair."""

    code = "incompatible"
    reasons: tuple[Mismatch, ...] = ()


class RateLimited(RegistryError):
    """Too many requests: wait for retry_after."""

    code = "rate_limited"


class Unavailable(RegistryError):
    """No replica gave a usable answer. This says nothing about any engine."""

    code = "unavailable"
    settled = False


class StoreFull(RegistryError):
    """etcd's quota is used up."""

    code = "store_full"


class NotModified(RegistryError):
    """The reply would have the ETag that the caller sent."""

    code = "not_modified"


_BY_CODE = {cls.code: cls for cls in RegistryError.__subclasses__()}


def _from_problem(problem: Mapping[str, Any]) -> RegistryError:
    error = _BY_CODE.get(problem["code"], RegistryError)(str(problem.get("detail", "")))
    error.code = problem["code"]
    if "limit" in problem:
        error.limit = problem["limit"]
    if isinstance(error, Superseded):
        error.current_boot_id = problem.get("current_boot_id", "")
    elif isinstance(error, Incomplete):
        error.missing = decode(tuple[Rank, ...], problem.get("missing") or [])
    elif isinstance(error, Down):
        error.reason = problem.get("reason", "")
    elif isinstance(error, Incompatible):
        error.reasons = decode(tuple[Mismatch, ...], problem.get("reasons") or [])
    return error
