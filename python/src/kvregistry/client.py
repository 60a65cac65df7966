"""The REST API, with one method for each route."""

import dataclasses
import functools
import math
import os
import re
import ssl
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from . import _files
from ._checks import check_name, check_seconds
from ._renewals import Renewals, Take
from ._stream import Watch
from ._transport import Reply, Transport
from ._wire import decode, encode, fields
from .diagnosis import EngineMatches, Findings, FleetEvents
from .engine import Cordon, Drain, Spec, Summary, Worker
from .errors import Invalid, RegistryError, Unavailable, _from_problem
from .feeds import Feed, FeedReport
from .replies import (
    Boot,
    Handshake,
    Imported,
    Listing,
    Lookup,
    LookupRequest,
    Plan,
    Pools,
    RankStatus,
    Registered,
    Renewed,
    Transfer,
)

T = TypeVar("T")
L = TypeVar("L", bound=Lookup)
Path = str | os.PathLike[str]

# A long poll that a proxy or a shutdown has cut is resumed. A failure sooner than this means that the server is down.
_MIN_LONG_POLL = 1.0
_EXPORT_SECONDS = 300.0
_IMPORT_ENTRIES = 100  # in one request, which keeps it within the server's default limit


class Client:
    """One namespace of a registry. Threads and forked children may share it.

    An argument left as None comes from KVREGISTRY_SERVER, _NAMESPACE, _TOKEN, _CA_CERT, _CLIENT_CERT or _CLIENT_KEY.
    server_file and token_file (_SERVER_FILE, _TOKEN_FILE) stand in for server and token. Files are read again when
    they change.
    Each call tries every server once, for timeout seconds each, and raises a RegistryError if it fails.
    """

    def __init__(
        self,
        server: str | Sequence[str] | None = None,
        *,
        namespace: str | None = None,
        token: str | None = None,
        ca_cert: Path | None = None,
        client_cert: Path | None = None,
        client_key: Path | None = None,
        timeout: float = 5.0,
        server_file: Path | None = None,
        token_file: Path | None = None,
    ) -> None:
        urls, current_token = _urls(server, server_file), _token(token, token_file)
        tls = _tls(
            _setting(ca_cert, "CA_CERT"), _setting(client_cert, "CLIENT_CERT"), _setting(client_key, "CLIENT_KEY")
        )
        self.namespace = check_name("namespace", _setting(namespace, "NAMESPACE") or "default")
        self.timeout = check_seconds("timeout", timeout)
        self._root = f"/v1/namespaces/{self.namespace}"
        self._transport = Transport(urls, current_token, tls)

    @classmethod
    def _on_socket(cls, path: str, timeout: float) -> "Client":
        """Returns a client of an agent's socket, which has the namespace and the credentials. It reads no variable."""
        client = cls("http://agent", namespace="default", token="", timeout=timeout)
        client._transport = Transport(lambda: [f"unix:{path}"], lambda: "", ssl.create_default_context)
        return client

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the idle connections. A later call opens a new one."""
        self._transport.close()

    def register(
        self,
        name: str,
        spec: Spec,
        workers: Iterable[Worker] = (),
        *,
        boot_id: str,
        lease: str,
        ttl: int = 10,
        ready: bool = True,
        generation: int = 0,
        seq: int = 0,
        age_ms: int = 0,
        drain: Drain | None = None,
        cordon: Cordon | None = None,
        timeout: float | None = None,
    ) -> Registered:
        """Declares everything that one lease holds, once. Registration also keeps it alive."""
        body = {
            **fields(spec, Spec),
            "boot_id": boot_id,
            "lease": lease,
            "ttl_seconds": ttl,
            "ready": ready,
            "generation": generation,
            "seq": seq,
            "age_ms": age_ms,
            **({"drain": drain} if drain else {}),
            **({"cordon": cordon} if cordon else {}),
            "workers": [fields(worker, Worker) for worker in workers],
        }
        return self._call("PUT", self._engine(name), _as(Registered), body=body, timeout=timeout)

    def renew(self, lease: str, *, timeout: float | None = None) -> Renewed:
        return self._call("POST", f"{self._lease(lease)}/renew", _as(Renewed), timeout=timeout)

    def renewals(self, lease: str, ttl: Callable[[], int], begin: Callable[[], Take[Renewed]]) -> Renewals[Renewed]:
        """Returns the loop by which a Registration renews its lease."""
        return Renewals(self._transport, f"{self._lease(lease)}/renew", _as(Renewed), ttl, begin)

    def release(self, lease: str, reason: str = "stopped", *, timeout: float | None = None) -> None:
        """Gives up a lease's workers. The reason "crashed" ends the whole boot."""
        self._call("DELETE", self._lease(lease), _nothing, {"reason": reason}, timeout=timeout)

    def engines(
        self,
        *,
        role: str | None = None,
        model: str | None = None,
        revision: str | None = None,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
        engine_id: str | None = None,
        host: str | None = None,
        address: str | None = None,
        pairs_with: str | None = None,
        consistency: str | None = None,
    ) -> Listing:
        query = _selector(role, model, revision, labels) | {
            "state": state,
            "engine_id": engine_id,
            "host": host,
            "address": address,
            "pairs_with": pairs_with,
            "consistency": consistency,
        }
        return self._call("GET", f"{self._root}/engines", _as(Listing), query)

    def engine(self, name: str, *, consistency: str | None = None) -> Summary:
        """Returns the current boot, also when it is down."""
        return self._call("GET", self._engine(name), _as(Summary), {"consistency": consistency})

    def lookup(
        self,
        name: str,
        *,
        dp: int | None = None,
        pp: int | None = None,
        tp: int | None = None,
        pcp: int | None = None,
        boot_id: str | None = None,
        version: str | None = None,
        wait: float = 0,
        etag: str | None = None,
        consistency: str | None = None,
        lean: bool = False,
    ) -> Lookup:
        """Returns an engine's workers, filtered by any axes given.

        boot_id and version pin the engine. wait blocks for up to 60 s while it is unknown, down or incomplete. With
        etag, an unchanged reply raises NotModified. lean leaves the engine's replicas and hosts empty.
        """
        query = {"dp": dp, "pp": pp, "tp": tp, "pcp": pcp}
        pins = {"boot_id": boot_id, "version": version, "consistency": consistency, "lean": _flag(lean)}
        return self._look_up(Lookup, f"{self._engine(name)}/workers", query | pins, wait, etag)

    def lookups(
        self, requests: Iterable[str | LookupRequest], *, consistency: str | None = None, lean: bool = False
    ) -> list[Lookup | RegistryError]:
        """Looks up to 256 engines up in one request. Returns, in order, each one's reply or the error of its lookup."""

        def parse(reply: Reply) -> list[Lookup | RegistryError]:
            results: list[Lookup | RegistryError] = []
            for each in reply.data["lookups"]:
                if "error" in each:
                    results.append(error := _from_problem(each["error"]))
                    error.settled, error.stale = error.settled and reply.settled, reply.stale
                else:
                    results.append(dataclasses.replace(decode(Lookup, each), settled=reply.settled, stale=reply.stale))
            return results

        body = {"lookups": [LookupRequest(each) if isinstance(each, str) else each for each in _many(requests)]}
        query = {"consistency": consistency, "lean": _flag(lean)}
        return self._call("POST", f"{self._root}/lookups", parse, query, body=body)

    def handshake(
        self,
        *,
        producer: str | None = None,
        consumer: str | None = None,
        asker: str = "consumer",
        pp: int = 0,
        tp: int = 0,
        pcp: int = 0,
        peer_dp: int | None = None,
        peer_engine_id: str | None = None,
        boot_id: str | None = None,
        version: str | None = None,
        wait: float = 0,
        etag: str | None = None,
        consistency: str | None = None,
        lean: bool = False,
    ) -> Handshake:
        """Returns the peer workers that the asker's rank (pp, tp, pcp) is linked to.

        asker is "consumer" or "producer". peer_dp is the other side's DP rank, and peer_engine_id may stand for its
        name and DP rank. The other arguments are those of lookup.
        """
        query = {
            "producer": producer,
            "consumer": consumer,
            "for": asker,
            "pp": pp,
            "tp": tp,
            "pcp": pcp,
            "consumer_dp" if asker == "producer" else "producer_dp": peer_dp,
            "peer_engine_id": peer_engine_id,
        }
        pins = {"boot_id": boot_id, "version": version, "consistency": consistency, "lean": _flag(lean)}
        return self._look_up(Handshake, f"{self._root}/handshake", query | pins, wait, etag)

    def ranks(self, name: str) -> tuple[RankStatus, ...]:
        """Returns the ranks that are present, in any state of the engine."""
        return self._call("GET", f"{self._engine(name)}/ranks", _as(tuple[RankStatus, ...], "ranks"))

    def history(self, name: str) -> tuple[Boot, ...]:
        """Returns a name's boots, newest first."""
        return self._call("GET", f"{self._engine(name)}/history", _as(tuple[Boot, ...], "boots"))

    def drain(self, name: str, *, boot_id: str | None = None, reason: str = "", sticky: bool = False) -> Summary:
        body = {"boot_id": boot_id, "reason": reason, "sticky": sticky}
        return self._call("PUT", f"{self._engine(name)}/drain", _as(Summary), body=body)

    def undrain(self, name: str, *, boot_id: str | None = None) -> Summary:
        return self._call("DELETE", f"{self._engine(name)}/drain", _as(Summary), body={"boot_id": boot_id})

    def evict(self, name: str, boot_id: str) -> None:
        """Ends that boot for good."""
        self._call("DELETE", self._engine(name), _nothing, {"boot_id": boot_id})

    def cordon(self, host: str, *, reason: str = "") -> Cordon:
        """Makes every engine on that host draining, now and later, until uncordon."""
        return self._call("PUT", self._cordon(host), _as(Cordon), body={"reason": reason})

    def uncordon(self, host: str) -> None:
        """Lifts a host's cordon. Having none is no error."""
        self._call("DELETE", self._cordon(host), _nothing)

    def cordons(self, *, consistency: str | None = None) -> tuple[Cordon, ...]:
        """Returns the cordons, by host."""
        query = {"consistency": consistency}
        return self._call("GET", f"{self._root}/cordons", _as(tuple[Cordon, ...], "cordons"), query)

    def pools(
        self,
        *,
        role: str | None = None,
        model: str | None = None,
        revision: str | None = None,
        labels: Mapping[str, str] | None = None,
        consistency: str | None = None,
    ) -> Pools:
        """Asks the server for the pools of the selected engines. Table.pools computes the same without the network."""
        query = _selector(role, model, revision, labels) | {"consistency": consistency}
        return self._call("GET", f"{self._root}/pools", _as(Pools), query)

    def plan(self, producer: str, consumer: str) -> Plan:
        return self._call("GET", f"{self._root}/plan", _as(Plan), {"producer": producer, "consumer": consumer})

    def transfer(
        self,
        producer: str,
        consumer: str,
        *,
        producer_dp: int | None = None,
        consumer_dp: int | None = None,
        callback_url: str | None = None,
    ) -> Transfer:
        """Asks the server for one request's legs. Table.transfer computes the same without the network."""
        optional = {"producer_dp": producer_dp, "consumer_dp": consumer_dp, "callback_url": callback_url}
        body = {"producer": producer, "consumer": consumer, **_given(optional)}
        return self._call("POST", f"{self._root}/transfers", _as(Transfer), body=body)

    def watch(
        self,
        *,
        role: str | None = None,
        model: str | None = None,
        revision: str | None = None,
        labels: Mapping[str, str] | None = None,
        engines: Iterable[str] | None = None,
        lean: bool = False,
        silence: float = 12.0,
    ) -> Watch:
        """Returns one connection's events. A replica sends one at least every 5 s. Table also reconnects.

        engines are the only names to follow, in place of the filters. lean leaves missing, replicas and hosts empty.
        """
        subscription = None if engines is None else {"engines": _many(engines)}
        return self._watch(_selector(role, model, revision, labels), subscription, lean, silence)

    def _watch(
        self, query: Mapping[str, Any], subscription: Mapping[str, Any] | None, lean: bool, silence: float
    ) -> Watch:
        target = _target(f"{self._root}/watch", {**query, "lean": _flag(lean)})
        body = None if subscription is None else encode(subscription)
        probe = _target(f"{self._root}/engines", {"engine_id": "-", "consistency": "cached"})
        return Watch(self._transport, target, probe, self.timeout, check_seconds("silence", silence), body)

    def _subscribe(self, watch: Watch, subscription_id: str, names: Sequence[str]) -> set[str]:
        """Adds engines to an open watch, and returns those that it now gets an event for."""
        target = f"{self._root}/subscriptions/{subscription_id}"
        return watch._post(target, encode({"engines": names}), lambda reply: set(reply.data["engines"]))

    def targets(
        self,
        *,
        role: str | None = None,
        model: str | None = None,
        revision: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list[dict[str, Any]]:
        """Returns the engines as Prometheus scrape targets."""
        return self._call("GET", f"{self._root}/targets", _as(list), _selector(role, model, revision, labels))

    def findings(self, *, consistency: str | None = None) -> Findings:
        """Returns what is wrong in the namespace now, as `kvregistry doctor` does."""
        return self._call(
            "GET",
            f"{self._root}/findings",
            lambda reply: dataclasses.replace(decode(Findings, reply.data), settled=reply.settled),
            {"consistency": consistency},
        )

    def events(
        self,
        *,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        engine: str | None = None,
        host: str | None = None,
        kinds: Iterable[str] = (),
        newest_first: bool = False,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> FleetEvents:
        """Returns one page of what has happened. since is inclusive. A datetime without a zone is local time."""
        query = {"since": _time(since), "until": _time(until), "engine": engine, "host": host, "kind": _many(kinds)}
        page = {"order": "newest" if newest_first else None, "cursor": cursor or None, "limit": limit}
        return self._call("GET", f"{self._root}/events", _as(FleetEvents), query | page)

    def feeds(self, *, consistency: str | None = None) -> tuple[Feed, ...]:
        """Returns each feed with its last report, as `kvregistry feeds` does."""
        return self._call("GET", f"{self._root}/feeds", _as(tuple[Feed, ...], "feeds"), {"consistency": consistency})

    def report_feed(self, lease: str, report: FeedReport) -> Feed:
        """Stores a feed's report under its lease, a UUID that only this feed knows, and renews the lease."""
        return self._call("PUT", self._feed_lease(lease), _as(Feed), body=fields(report))

    def renew_feed(self, lease: str) -> None:
        """Renews a feed's lease once. LeaseNotFound means "report again"."""
        self._call("POST", f"{self._feed_lease(lease)}/renew", _nothing)

    def release_feed(self, lease: str) -> None:
        """Says that a feed stops on purpose, and removes its report."""
        self._call("DELETE", self._feed_lease(lease), _nothing)

    def forget_feed(self, feed_id: str) -> None:
        """Removes a feed by its id, which ends the finding of a lost one. It needs an admin token."""
        self._call("DELETE", f"{self._root}/feeds/{check_name('feed_id', feed_id)}", _nothing)

    def resolve(self, text: str) -> EngineMatches:
        """Finds the namespace's engines by a name, an engine id, a boot id, a host, a host:port or a URL."""
        return self._call("GET", "/v1/resolve", _as(EngineMatches), {"q": text, "namespace": self.namespace})

    def export(self, *, all_namespaces: bool = False) -> dict[str, Any]:
        """Returns the drains, cordons, evictions and history, as the JSON that `kvregistry export` writes."""
        query = {"namespace": None if all_namespaces else self.namespace}
        return self._call("GET", "/v1/export", _as(dict), query, timeout=max(self.timeout, _EXPORT_SECONDS))

    def import_(self, export: Mapping[str, Any], *, dry_run: bool = False) -> Imported:
        """Adds what an export has and the registry lacks, in the namespaces that it names.

        All of it is checked before anything is written. After a failure midway it is safe to repeat.
        """
        # Cordons go first, so that their engines are never routed to meanwhile.
        parts = [
            {**export, "cordons": [], "engines": [], kind: export[kind][start : start + _IMPORT_ENTRIES]}
            for kind in ("cordons", "engines")
            for start in range(0, len(export.get(kind) or ()), _IMPORT_ENTRIES)
        ] or [dict(export)]
        for only_check in [True] if dry_run else [True, False]:
            query = {"dry_run": _flag(only_check)}
            results = [self._call("POST", "/v1/import", _as(Imported), query, body=part) for part in parts]
        return Imported(
            changed=sum(result.changed for result in results),
            unchanged=sum(result.unchanged for result in results),
            notes=tuple(note for result in results for note in result.notes),
        )

    def namespaces(self) -> dict[str, dict[str, int]]:
        """Returns the number of engines in each state, for each namespace that the token may read."""
        return self._call("GET", "/v1/namespaces", lambda r: {n["name"]: n["engines"] for n in r.data["namespaces"]})

    def status(self) -> dict[str, Any]:
        """Returns one replica's health and counters."""
        return self._call("GET", "/v1/status", _as(dict))

    def _engine(self, name: str) -> str:
        return f"{self._root}/engines/{check_name('name', name)}"

    def _cordon(self, host: str) -> str:
        # The server checks the rest. Without a host, or with only dots, the path would name another route.
        if not isinstance(host, str) or not host.strip("."):
            raise Invalid(f"host is {host!r}: want an IP address or a DNS name")
        return f"{self._root}/cordons/{quote(host, safe='')}"

    def _lease(self, lease: str) -> str:
        return f"{self._root}/leases/{quote(lease, safe='')}"

    def _feed_lease(self, lease: str) -> str:
        return f"{self._root}/feed-leases/{check_name('lease', lease)}"

    def _look_up(self, cls: type[L], path: str, query: Mapping[str, Any], wait: float, etag: str | None) -> L:
        if not 0 <= wait <= 60:
            raise Invalid(f"wait is {wait}: want 0 to 60 seconds")
        while True:
            began = time.monotonic()
            try:
                return self._transport.call(
                    "GET",
                    _target(path, {**query, "wait": f"{math.ceil(wait * 1000)}ms" if wait else None}),
                    lambda r: dataclasses.replace(decode(cls, r.data), etag=r.etag, settled=r.settled, stale=r.stale),
                    self.timeout + wait,
                    headers=_given({"If-None-Match": etag}),
                )
            except Unavailable:
                lasted = time.monotonic() - began
                if not _MIN_LONG_POLL <= lasted < wait:
                    raise
                wait -= lasted

    def _call(
        self,
        method: str,
        path: str,
        parse: Callable[[Reply], T],
        query: Mapping[str, Any] | None = None,
        *,
        body: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> T:
        content, headers = None, {}
        if body is not None:
            try:
                content, headers = encode(body), {"Content-Type": "application/json"}
            except (TypeError, ValueError) as error:
                raise Invalid(str(error)) from None
        return self._transport.call(
            method, _target(path, query or {}), parse, timeout or self.timeout, content, headers
        )


def _as(cls: type[T], key: str = "") -> Callable[[Reply], T]:
    return lambda reply: decode(cls, reply.data[key] if key else reply.data)


def _nothing(reply: Reply) -> None:
    return None


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _many(values: Iterable[T]) -> list[T]:
    """Takes a lone string as one value, and not as its letters."""
    return list([values] if isinstance(values, str) else values)  # type: ignore[list-item]


def _time(value: datetime | str | None) -> str | None:
    return value.astimezone().isoformat() if isinstance(value, datetime) else value


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _target(path: str, query: Mapping[str, Any]) -> str:
    encoded = urlencode(_given(query), doseq=True)
    return f"{path}?{encoded}" if encoded else path


def _selector(
    role: str | None, model: str | None, revision: str | None, labels: Mapping[str, str] | None
) -> dict[str, Any]:
    pairs = [f"{key}={value}" for key, value in (labels or {}).items()]
    return {"role": role, "model": model, "revision": revision, "label": pairs}


def _setting(given: Path | None, variable: str) -> str:
    return (os.environ.get(f"KVREGISTRY_{variable}", "") if given is None else os.fspath(given)).strip()


def _file(value: object, path: Path | None, variable: str) -> str:
    """Returns the file that stands in for a setting, or "". An argument wins over both variables."""
    return "" if path is None and value is not None else _setting(path, f"{variable}_FILE")


def _urls(server: str | Sequence[str] | None, server_file: Path | None) -> Callable[[], Sequence[str]]:
    path = _file(server, server_file, "SERVER")
    if path:
        return _files.servers(path).get
    if server is None:
        server = _setting(None, "SERVER") or "http://127.0.0.1:7600"
    urls = _files.parse_servers(server if isinstance(server, str) else ",".join(server))
    return lambda: urls


def _token(given: str | None, token_file: Path | None) -> Callable[[], str]:
    path = _file(given, token_file, "TOKEN")
    if path:
        return _files.token(path).get
    token = _setting(given, "TOKEN")
    if not re.fullmatch(r"[!-~]*", token):
        raise Invalid("the token holds a space or a character that is not printable ASCII")
    return lambda: token


def _tls(*given: str) -> Callable[[], ssl.SSLContext]:
    """Returns what gives each new connection its context. The files are not opened before the first."""
    paths = [path and os.path.abspath(path) for path in given]

    @functools.cache
    def files() -> _files.Reloaded[ssl.SSLContext]:
        # OpenSSL opens the files itself, so nothing else may read a pipe.
        watched = [path for path in paths if path and not _files.is_pipe(path)]
        return _files.Reloaded("certificates", watched, lambda _: _tls_context(*paths))

    return lambda: files().poll()


def _tls_context(ca_cert: str, client_cert: str, client_key: str) -> ssl.SSLContext:
    if client_key and not client_cert:
        raise Invalid("client_key is given without client_cert")
    try:
        context = ssl.create_default_context(cafile=ca_cert or None)
    except OSError as error:
        raise Invalid(f"ca_cert is {ca_cert!r}: {error}") from None
    if client_cert:
        try:
            # Without a password, an encrypted key would make OpenSSL prompt on the terminal.
            context.load_cert_chain(client_cert, client_key or None, password="")
        except OSError as error:
            raise Invalid(f"client_cert is {client_cert!r} and client_key is {client_key!r}: {error}") from None
    return context
