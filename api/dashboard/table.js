// The fleet: a count for each state, and a table for each group.

import { h } from "./dom.js";
import { SIDES, missingSidesText, needsAttention, servesAs, wasShutDown } from "./groups.js";
import { stateBadge, unconfirmedNote } from "./components.js";
import { engineLink, link } from "./route.js";
import { matcher } from "./search.js";
import { UNKNOWN_MODEL, age, layout, number, shortList, stateReason } from "./format.js";

const STATES = ["ready", "incomplete", "unready", "draining", "down"];
const COLUMNS = ["engine", "state", "role", "layout", "hosts", "age", "note"];
// A large group would otherwise bury the ones below it.
const FOLDED_ROWS = 30;

export function fleetTable(view) {
  if (!view.session.fleet.synced) return h("p.empty", "Nothing has been read from the registry yet.");
  const matches = matcher(view.route);
  const tables = view.groups.flatMap((group) => {
    const engines = group.engines.filter(matches);
    return engines.length > 0 ? groupTable(view, group, engines) : [];
  });
  return [stateFilters(view), tables.length > 0 ? tables : h("p.empty", emptyMessage(view))];
}

function emptyMessage({ engines, session, route }) {
  if (engines.size > 0) return ["No engine matches. ", h("a", { href: link(route, { q: "", state: "" }) }, "Show all")];
  if (!session.fleet.settled) return "No engine is known yet. The registry is unsettled, so that proves nothing.";
  return [`Namespace ${session.namespace} has no engines. To see some, run `, h("code", "kvregistry demo --keep"), "."];
}

function stateFilters({ engines, route }) {
  const byState = Map.groupBy(engines.values(), (engine) => engine.state);
  const filter = (state, n) =>
    h("a", { href: link(route, { state }), class: n > 0 ? state : "none", "aria-current": route.state === state && "true" }, h("b", number(n)), " ", state || "all");
  return h("nav.filters", { "aria-label": "Filter by state" }, filter("", engines.size), STATES.map((state) => filter(state, byState.get(state)?.length ?? 0)));
}

function groupTable(view, group, engines) {
  const unfolded = view.unfolded.has(group.key);
  const toggle = () => {
    view.unfolded[unfolded ? "delete" : "add"](group.key);
    view.redraw();
  };
  const side = (name) =>
    h("span.side", h("b", number(group.ready[name].length)), `/${number(group.engines.filter((e) => servesAs(e, name) && !wasShutDown(e)).length)} ${name}`);
  return h("section.group", { key: group.key },
    h("div.head",
      h("h2", group.model.name || UNKNOWN_MODEL, group.model.revision && [" ", h("code", group.model.revision)]),
      group.lacks.length > 0 && h("span.lack", missingSidesText(group)),
      h("span.sides", SIDES.map(side), " ready")),
    h("table",
      h("thead", h("tr", COLUMNS.map((column) => h("th", { class: `${column}-cell`, scope: "col" }, column)))),
      h("tbody", (unfolded ? engines : mostRelevant(view, engines)).map((engine) => row(view, engine)))),
    engines.length > FOLDED_ROWS && h("button.more", { onclick: toggle }, unfolded ? "Show fewer" : `Show all ${number(engines.length)}`));
}

const isOpen = ({ route }, engine) => [route.engine, route.producer, route.consumer].includes(engine.name);

/** Picks the rows that matter most, but keeps the order, so that a row does not jump when its state changes. */
function mostRelevant(view, engines) {
  const priority = (e) => [isOpen(view, e), needsAttention(e), e.state === "draining" || view.restarts.found.has(e.name), !wasShutDown(e), true].indexOf(true);
  const picked = new Set(Object.values(Object.groupBy(engines, priority)).flat().slice(0, FOLDED_ROWS));
  return engines.filter((engine) => picked.has(engine));
}

// A summary never changes, so an engine's row is made again only when its note, age or link has.
const rows = new WeakMap();

function row(view, engine) {
  const restart = view.restarts.found.get(engine.name);
  const restarted = restart && (restart.times > 1 ? `${restart.times} restarts` : "restarted");
  const warnings = engine.warnings.map((warning) => (warning === "engine_id_reused" ? "engine id reused" : warning));
  const note = [unconfirmedNote(view, engine), stateReason(engine), restarted, ...warnings].filter(Boolean).join(" · ");
  const context = { note, open: isOpen(view, engine), age: engine.state === "down" ? "" : age(engine.started_at) };
  const stamp = [...Object.values(context), view.route.ns, view.route.q, view.route.state].join("\n");
  if (rows.get(engine)?.stamp !== stamp) rows.set(engine, { stamp, row: makeRow(view, engine, context) });
  return rows.get(engine).row;
}

function makeRow(view, engine, { note, open, age }) {
  const hosts = shortList(engine.hosts, 1) || (engine.endpoint ?? "").replace(/^.*?\/\//, "");
  return h("tr", { key: engine.name, class: open && "open" },
    h("th.engine-cell", { scope: "row" }, h("a", { href: engineLink(view.route, engine.name), title: engine.name }, engine.name)),
    h("td.state-cell", stateBadge(engine)),
    h("td.role-cell", engine.role),
    h("td.layout-cell", engine.role && layout(engine.parallel)),
    h("td.hosts-cell", { title: hosts }, hosts),
    h("td.age-cell", age),
    h("td.note-cell", { title: note, class: needsAttention(engine) && "troubled" }, note));
}
