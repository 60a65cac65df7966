"""The connector's settings, from kv_connector_extra_config and the environment."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..client import _check_name
from ..errors import Invalid

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_KEYS = ("name", "endpoint", "role", "labels", "fabric", "ttl_seconds", "probe_endpoint")
_WHERE = "kv_connector_extra_config.kvregistry"


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    """The name in the registry, with the DP rank if the server has several."""
    role: str
    endpoint: str
    labels: Mapping[str, str]
    fabric: str
    ttl: int
    probe: tuple[str, int] | None
    """The address that must accept connections for the engine to be ready."""
    dp_offset: int
    enforce_compatibility: bool


def read(config: Any, environ: Mapping[str, str], port_offset: int = 0) -> Settings:
    """Reads the settings of one DP engine from its VllmConfig. Raises Invalid for the first that is wrong.

    port_offset is how far above the given endpoint's port this engine's API server listens.
    """
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config
    mode = extra.get("transfer_mode", "pull")
    if mode != "pull":
        raise Invalid(f"kv_connector_extra_config.transfer_mode is {mode!r}: kvregistry.vllm only has 'pull'")
    given = _given(extra)

    endpoint = environ.get("KVREGISTRY_ENDPOINT", "").strip() or _typed(given, "endpoint", "", "a URL").strip()
    address = _address(endpoint) if endpoint else None
    name = environ.get("KVREGISTRY_NAME", "").strip() or _typed(given, "name", "", "a string").strip()
    if not name:
        if address is None:
            raise Invalid(
                f"the engine has no name: set KVREGISTRY_NAME or KVREGISTRY_ENDPOINT, or name or endpoint in {_WHERE}"
            )
        name = re.sub(r"[^A-Za-z0-9.]+", "-", f"{address[0]}-{address[1]}").lstrip("-")
    # For a dense model, vLLM gives each DP engine a DP size of 1. Only the suffix on the engine id shows its rank.
    suffix = f"dp{config.parallel_config.data_parallel_index}"
    if transfer.engine_id.endswith(f"_{suffix}"):
        name = f"{name}-{suffix}"
    if address is not None and port_offset:
        endpoint = _with_port(endpoint, address[1] + port_offset)
        address = _address(endpoint)

    role = _typed(given, "role", _ROLES[transfer.kv_role], "a string")
    if role not in _ROLES.values():
        raise Invalid(f"{_WHERE}.role is {role!r}: want prefill, decode or both")
    ttl = _typed(given, "ttl_seconds", 10, "a whole number from 2 to 300")
    if not 2 <= ttl <= 300:
        raise Invalid(f"{_WHERE}.ttl_seconds is {ttl}: want a whole number from 2 to 300")

    return Settings(
        name=_check_name("the engine's name", name),
        role=role,
        endpoint=endpoint,
        labels=_labels(f"{_WHERE}.labels", given.get("labels")) | _labels_from(environ),
        fabric=environ.get("KVREGISTRY_FABRIC", "").strip() or _typed(given, "fabric", "", "a string").strip(),
        ttl=ttl,
        probe=address if _typed(given, "probe_endpoint", True, "true or false") else None,
        dp_offset=_dp_offset(config.parallel_config),
        enforce_compatibility=bool(extra.get("enforce_handshake_compat", True)),
    )


def _given(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in extra:
        if key != "kvregistry" and re.sub(r"[-_]", "", key.lower()).startswith("kvregistry"):
            raise Invalid(f"kv_connector_extra_config has {key!r}: the settings go in one object, {_WHERE}")
    given = extra.get("kvregistry")
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise Invalid(f"{_WHERE} is {given!r}: want an object")
    for key in given:
        if key in ("server", "namespace", "token"):
            raise Invalid(f"{_WHERE} has no {key!r}: set KVREGISTRY_{key.upper()} in the environment")
        if key not in _KEYS:
            close = difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0.4)
            raise Invalid(f"{_WHERE} has no {key!r}: " + (f"did you mean {close[0]!r}?" if close else f"want {_KEYS}"))
    return given


def _typed(given: Mapping[str, Any], key: str, default: Any, want: str) -> Any:
    value = given.get(key)
    if value is None:
        return default
    if type(value) is not type(default):
        raise Invalid(f"{_WHERE}.{key} is {value!r}: want {want}")
    return value


def _labels_from(environ: Mapping[str, str]) -> dict[str, str]:
    text = environ.get("KVREGISTRY_LABELS", "").strip()
    try:
        return _labels("KVREGISTRY_LABELS", json.loads(text) if text else None)
    except json.JSONDecodeError:
        raise Invalid(f'KVREGISTRY_LABELS is {text!r}: want a JSON object such as {{"zone": "a"}}') from None


def _labels(where: str, labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, dict):
        raise Invalid(f"{where} is {labels!r}: want an object of strings")
    for key, value in labels.items():
        if not isinstance(value, str):
            raise Invalid(f"{where}.{key} is {value!r}: want a string")
    return labels


def _with_port(endpoint: str, port: int) -> str:
    url = urlsplit(endpoint)
    host = re.sub(r":\d*$", "", url.netloc)
    return url._replace(netloc=f"{host}:{port}").geturl()


def _address(endpoint: str) -> tuple[str, int]:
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


def _dp_offset(parallel: Any) -> int:
    """Returns the X-data-parallel-rank that picks this engine. An API server numbers only the engines behind it."""
    if parallel.data_parallel_external_lb:
        return 0
    return int(parallel.data_parallel_rank_local if parallel.data_parallel_hybrid_lb else parallel.data_parallel_index)
