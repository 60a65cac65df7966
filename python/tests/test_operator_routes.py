"""The routes for operators, and many lookups in one request."""

import dataclasses
import json
import uuid
from datetime import datetime, timedelta

import pytest

import kvregistry as k
from registry_process import ROOT
from samples import Boot


@pytest.mark.parametrize(
    "cls",
    [
        k.Finding,
        k.Findings,
        k.Restart,
        k.Rollout,
        k.FleetEvent,
        k.FleetEvents,
        k.EventGap,
        k.EngineMatch,
        k.EngineMatches,
        k.Imported,
        k.Feed,
        k.FeedReport,
        k.FeedSelector,
        k.FeedEngine,
        k.RouterModel,
        k.PoolSwitch,
    ],
)
def test_a_reply_has_the_fields_of_its_schema_and_needs_no_optional_one(cls):
    schemas = json.loads((ROOT / "api" / "openapi.json").read_text())["components"]["schemas"]
    schema, fields = schemas[cls.__name__.removeprefix("Engine")], dataclasses.fields(cls)
    assert {field.name for field in fields} - {"settled"} == set(schema["properties"])
    needed = {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}
    assert needed <= set(schema.get("required", ()))


def test_many_lookups_give_each_engine_or_its_own_error(client):
    old, p = Boot(client, "p"), Boot(client, "p", 0x2000, dp=2)
    asked = ["p", k.LookupRequest("p", dp=1, boot_id=p.id), k.LookupRequest("p", boot_id=old.id), "nobody"]
    whole, one, superseded, unknown = client.lookups(asked)
    assert (whole.workers, one.workers) == (client.lookup("p").workers, client.lookup("p", dp=1).workers)
    assert (type(superseded), superseded.current_boot_id, type(unknown)) == (k.Superseded, p.id, k.NotFound)


def test_findings_name_what_stops_serving_and_count_restarts(client):
    Boot(client, "p"), Boot(client, "p")
    found = client.findings()
    assert [(f.code, f.severity, f.engines) for f in found.findings] == [("model_cannot_serve", "critical", ("p",))]
    assert ([(r.engine, r.times, r.after) for r in found.restarts], found.settled) == ([("p", 1, "superseded")], True)


def test_events_are_selected_and_paged(client):
    Boot(client, "p").stop("crashed")
    client.cordon("192.0.2.11", reason="new driver")
    kinds = ["started", "ended", "cordoned"]
    first = client.events(kinds=kinds, limit=2, since=datetime.now() - timedelta(minutes=10))
    assert ([(e.kind, e.engine) for e in first.events], first.more) == ([("started", "p"), ("ended", "p")], True)
    (last,) = client.events(kinds=kinds, cursor=first.cursor).events
    assert (last.hosts, last.reason) == (("192.0.2.11",), "new driver")
    assert client.events(newest_first=True, limit=1).events == client.events(kinds="cordoned").events == (last,)
    assert client.events(kinds=kinds, until=first.events[0].at).events == ()


def test_a_feed_reports_and_is_listed_until_it_is_released_or_forgotten(client):
    Boot(client, "p")
    lease = str(uuid.uuid4())
    report = k.FeedReport(
        kind="own",
        router="http://gateway",
        ttl_seconds=300,
        selector=k.FeedSelector(labels={"zone": "a"}),
        models=(k.RouterModel(model="m", prefill=1, decode=1, engines=("d", "q")),),
        engines=(k.FeedEngine(name="p", status="refused", reason="too far away"),),
    )
    feed = client.report_feed(lease, report)
    client.renew_feed(lease)
    assert (client.feeds(), feed.report, feed.state) == ((feed,), report, "live")
    assert [(f.code, f.engines) for f in client.findings().findings if f.router] == [("engine_held", ("p",))]
    assert [(e.router, e.engines) for e in client.events(kinds="held").events] == [("http://gateway", ("p",))]
    client.forget_feed(feed.id)
    with pytest.raises(k.LeaseNotFound):
        client.renew_feed(lease)
    client.report_feed(lease, report)
    client.release_feed(lease)
    assert client.feeds() == ()


def test_an_engine_id_resolves_to_its_boot(client):
    old, new = Boot(client, "p"), Boot(client, "p")
    (now,), (before,) = (client.resolve(boot.engine_id()).matches for boot in (new, old))
    assert (now.name, now.by, now.earlier_boot, before.earlier_boot.boot_id) == ("p", "engine_id", None, old.id)


def test_an_export_is_checked_whole_and_then_imported_in_parts(client, own_registry, monkeypatch):
    monkeypatch.setattr("kvregistry.client._IMPORT_ENTRIES", 2)
    for name in "abc":
        Boot(client, name).stop()
    client.cordon("192.0.2.11")
    export, target = client.export(), k.Client(own_registry.url, namespace=client.namespace, timeout=30)
    spoiled = json.loads(json.dumps(export))
    spoiled["engines"][-1]["name"] = "a/b"
    with pytest.raises(k.Invalid, match="a/b"):
        target.import_(spoiled)
    assert (target.import_(export, dry_run=True).changed, target.cordons()) == (4, ())
    assert (target.import_(export).changed, target.import_(export).unchanged) == (4, 4)
    assert (target.cordons(), target.history("c")) == (client.cordons(), client.history("c"))
