"""A plug-in's settings, from its environment."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from ..._checks import check_name, resolve_boot_id
from ...errors import Invalid
from .. import agent_path


@dataclass(frozen=True)
class Checkpoint:
    """Says which weights are loaded, for an agent that cannot read the command line, as behind a start script."""

    model: str = ""
    revision: str = ""
    load_format: str = ""
    download_dir: str = ""


def checkpoint(model: str, revision: str | None, load_format: str, download_dir: str | None) -> Checkpoint:
    # The engine's variables, which say where the hub's cache is, may differ from the agent's.
    cache = download_dir or getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", "")
    model = os.path.abspath(model) if os.path.isdir(model) else model
    return Checkpoint(model, str(getattr(revision, "resolved", revision) or ""), load_format, str(cache))


@dataclass(frozen=True, kw_only=True)
class Settings:
    role: str
    agent: str = ""
    """The path of the agent's socket. The agent then decides the name, boot id, endpoint, TTL and readiness."""
    name: str = ""
    """The name in the registry, with the DP rank if each registers for itself."""
    boot_id: str = ""
    endpoint: str = ""
    ttl: int = 10
    probe: tuple[str, int] | None = None
    """The address that must accept connections for the engine to be ready."""
    labels: Mapping[str, str] = field(default_factory=dict)
    fabric: str = ""
    checkpoint: Checkpoint = Checkpoint()
    switches: int = 0
    """How often the engine has switched its role."""
    dp_ranks: int = 0
    """How many DP ranks are behind the endpoint, if the spec describes only one."""
    dp_offset: int = 0
    """That one's rank, as the endpoint counts them."""
    dp_index: int = 0
    """That one's rank among all endpoints."""
    port_offset: int | None = None
    """What is added to the endpoint's port, if each DP rank has a port of its own."""
    refuse: bool = True
    """If false, a dead or incompatible peer is only logged."""
    enforce_compatibility: bool = True
    """If false, the engine's own configuration has turned its compatibility check off, and so ours."""
    connect_ahead: int = 64
    """The most peers that one worker is connected to before their first request."""
    connect_concurrency: int = 2


def read(environ: Mapping[str, str], role: str, *, name: str = "", endpoint: str = "", fabric: str = "") -> Settings:
    """Reads the KVREGISTRY_ variables, which win over the arguments. Raises Invalid for the first that is wrong."""

    def variable(suffix: str) -> str:
        return environ.get(f"KVREGISTRY_{suffix}", "").strip()

    def number(suffix: str, default: int, least: int, most: int) -> int:
        text = variable(suffix) or str(default)
        if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise Invalid(f"KVREGISTRY_{suffix} is {text!r}: want a whole number from {least} to {most}")
        return int(text)

    refusals = variable("REFUSALS").lower() or "fail"
    if refusals not in ("fail", "warn"):
        raise Invalid(f"KVREGISTRY_REFUSALS is {refusals!r}: want fail or warn")
    found = Settings(
        role=role,
        agent=agent_path(environ),
        fabric=variable("FABRIC") or fabric.strip(),
        refuse=refusals == "fail",
        connect_ahead=number("CONNECT_AHEAD", Settings.connect_ahead, 0, 4096),
        connect_concurrency=number("CONNECT_CONCURRENCY", Settings.connect_concurrency, 1, 64),
    )
    if found.agent:
        if not os.access(found.agent, os.W_OK):
            raise Invalid(f"this process cannot open {found.agent}: each node needs an agent, under the engine's user")
        return found

    endpoint = variable("ENDPOINT") or endpoint.strip()
    address = endpoint_address(endpoint) if endpoint else None
    name = variable("NAME") or name.strip()
    if not name:
        if address is None:
            raise Invalid(
                "the engine has no name: set KVREGISTRY_NAME or KVREGISTRY_ENDPOINT, or run it under the agent"
            )
        name = re.sub(r"[^A-Za-z0-9.]+", "-", f"{address[0]}-{address[1]}").lstrip("-")
    return replace(
        found,
        name=check_name("the engine's name", name),
        boot_id=resolve_boot_id(None),
        endpoint=endpoint,
        labels=_labels_from(variable("LABELS")),
        probe=address,
    )


def _labels_from(text: str) -> dict[str, str]:
    try:
        return check_labels("KVREGISTRY_LABELS", json.loads(text) if text else None)
    except json.JSONDecodeError:
        raise Invalid(f'KVREGISTRY_LABELS is {text!r}: want a JSON object such as {{"zone": "a"}}') from None


def check_labels(where: str, labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, dict):
        raise Invalid(f"{where} is {labels!r}: want an object of strings")
    for key, value in labels.items():
        if not isinstance(value, str):
            raise Invalid(f"{where}.{key} is {value!r}: want a string")
    return labels


def endpoint_address(endpoint: str) -> tuple[str, int]:
    if "@" in endpoint:
        raise Invalid("the endpoint holds credentials, which every reader of the registry would see")
    try:
        url = urlsplit(endpoint)
        host, port = url.hostname, url.port
    except ValueError as error:
        raise Invalid(f"the endpoint is {endpoint!r}: {error}") from None
    if url.scheme not in ("http", "https") or not host or port == 0:
        raise Invalid(f"the endpoint is {endpoint!r}: want a URL such as http://192.0.2.10:8100")
    if host in ("0.0.0.0", "::"):
        raise Invalid(f"the endpoint is {endpoint!r}: a wildcard is for listening; give the address that routers dial")
    return host, port or (443 if url.scheme == "https" else 80)
