// The fleet: a count for each state, and a table for each group.

import { h } from "./dom.js";
import { SIDES, servesAs, wasShutDown } from "./groups.js";
import { foldButton, inlineList, stateBadge, unconfirmedNote } from "./components.js";
import { engineLink, link } from "./route.js";
import { matcher, resolved } from "./search.js";
import { token } from "./token.js";
import { UNKNOWN_MODEL, age, layout, number, shortID, shortList, shortWeights, stateReason } from "./format.js";

const STATES = ["ready", "incomplete", "unready", "draining", "down"];
const COLUMNS = ["engine", "state", "role", "layout", "hosts", "age", "note"];
// A large group would otherwise bury the ones below it.
const FOLDED_ROWS = 30;

export function fleetTable(view) {
  if (!view.session.fleet.synced) return h("p.empty", "Nothing has been read from the registry yet.");
  const matches = matcher(view.route);
  const { exact, elsewhere } = resolved(view);
  const inState = matcher({ q: "", state: view.route.state });
  const best = new Set(exact.map(({ name }) => view.engines.get(name)).filter((engine) => engine && inState(engine)));
  const tables = view.groups.flatMap((group) => {
    const engines = group.engines.filter((engine) => matches(engine) && !best.has(engine));
    return engines.length > 0 ? engineTable(view, group.key, groupHead(view, group), engines) : [];
  });
  if (best.size > 0) tables.unshift(engineTable(view, "exact", h("h2", matchTitle(exact[0])), [...best]));
  return [stateFilters(view), elsewhere.length > 0 && otherNamespaces(view, elsewhere), tables.length > 0 ? tables : h("p.empty", emptyMessage(view))];
}

const matchTitle = ({ by, earlier_boot }) =>
  (earlier_boot ? `An id of the earlier boot ${shortID(earlier_boot.boot_id)}, which is over: ${earlier_boot.reason}` : `Found by ${by.replace("_", " ")}`);

const otherNamespaces = (view, matches) =>
  h("p.notice.info", { key: "elsewhere" }, "In other namespaces: ", inlineList(view, "elsewhere", matches, 3, ({ namespace, name }) =>
    h("a", { href: link({}, { ns: namespace, engine: name }) }, `${namespace}/${name}`)));

function emptyMessage({ engines, session, route }) {
  if (engines.size > 0) return ["No engine matches here. ", h("a", { href: link(route, { q: "", state: "" }) }, "Show all")];
  if (!session.fleet.settled) return "No engine is known yet. The registry is unsettled, so that proves nothing.";
  const server = new URL(".", location.href).href.slice(0, -1);
  return [
    `Namespace ${session.namespace} has no engines. To add one, put an agent in front of its command:`,
    h("code.command", `kvregistry agent --server ${server} -n ${session.namespace} -- vllm serve …`),
    token() && ["The agent needs a worker token in ", h("code", "KVREGISTRY_TOKEN"), "."],
  ];
}

function stateFilters({ engines, route }) {
  const byState = Map.groupBy(engines.values(), (engine) => engine.state);
  const filter = (state, n) =>
    h("a", { href: link(route, { state }), class: n > 0 ? state : "none", "aria-current": route.state === state && "true" }, h("b", number(n)), " ", state || "all");
  return h("nav.filters", { "aria-label": "Filter by state" }, filter("", engines.size), STATES.map((state) => filter(state, byState.get(state)?.length ?? 0)));
}

function groupHead(view, { model, engines, gone }) {
  const side = (name) => {
    const members = engines.filter((engine) => servesAs(engine, name) && !wasShutDown(engine));
    return h("span.side", h("b", number(members.filter(({ state }) => state === "ready").length)), `/${number(members.length)} ${name}`);
  };
  const findings = view.findings.byModel.get(model.name) ?? [];
  const stalled = findings.some(({ code }) => code === "model_cannot_serve") && !(gone && engines.every(wasShutDown));
  const names = new Set(engines.map(({ name }) => name));
  const unpaired = findings.filter(({ code }) => code === "unpaired").flatMap((finding) => finding.engines).filter((name) => names.has(name));
  return [
    h("h2", model.name || UNKNOWN_MODEL, model.revision && [" ", h("code", model.revision)], model.weights && [" ", h("code", `weights ${shortWeights(model.weights)}`)]),
    stalled ? h("span.lack", "cannot serve") : unpaired.length > 0 && h("span.lack", `${number(unpaired.length)} in no pool`),
    h("span.sides", SIDES.map(side), " ready"),
  ];
}

function engineTable(view, key, head, engines) {
  return h("section.group", { key },
    h("div.head", head),
    h("table",
      h("thead", h("tr", COLUMNS.map((column) => h("th", { class: `${column}-cell`, scope: "col" }, column)))),
      h("tbody", (view.unfolded.has(key) ? engines : mostRelevant(view, engines)).map((engine) => row(view, engine)))),
    engines.length > FOLDED_ROWS && h("div.more", foldButton(view, key, `Show all ${number(engines.length)}`)));
}

const isOpen = ({ route }, engine) => [route.engine, route.producer, route.consumer].includes(engine.name);

/** Picks the rows that matter most, but keeps the order, so that a row does not jump when its state changes. */
function mostRelevant(view, engines) {
  const priority = (e) => [isOpen(view, e), view.findings.troubles.has(e.name), (e.state !== "ready" && !wasShutDown(e)) || view.findings.restarts.has(e.name), !wasShutDown(e), true].indexOf(true);
  const picked = new Set(Object.values(Object.groupBy(engines, priority)).flat().slice(0, FOLDED_ROWS));
  return engines.filter((engine) => picked.has(engine));
}

// A summary never changes, so an engine's row is made again only when its note, age or link has.
const rows = new WeakMap();

function row(view, engine) {
  const restart = view.findings.restarts.get(engine.name);
  const trouble = view.findings.troubles.get(engine.name);
  const restarted = restart && (restart.times > 1 ? `${restart.times} restarts` : "restarted");
  const warnings = engine.warnings.map((warning) => (warning === "engine_id_reused" ? "engine id reused" : warning));
  const note = [unconfirmedNote(view, engine), stateReason(engine), engine.state === "ready" && trouble?.code.replace("_", " "), restarted, ...warnings].filter(Boolean).join(" · ");
  const context = { note, troubled: Boolean(trouble), open: isOpen(view, engine), age: engine.state === "down" ? "" : age(engine.started_at) };
  const stamp = [...Object.values(context), view.route.ns, view.route.q, view.route.state].join("\n");
  if (rows.get(engine)?.stamp !== stamp) rows.set(engine, { stamp, row: makeRow(view, engine, context) });
  return rows.get(engine).row;
}

function makeRow(view, engine, { note, troubled, open, age }) {
  const hosts = shortList(engine.hosts, 1) || (engine.endpoint ?? "").replace(/^.*?\/\//, "");
  const href = engineLink(view.route, engine.name);
  // The whole row opens the engine, which has all that a cell leaves out.
  const onclick = ({ target }) => {
    if (!target.closest("a") && getSelection().isCollapsed) location.hash = href;
  };
  return h("tr", { key: engine.name, class: open && "open", onclick },
    h("th.engine-cell", { scope: "row" }, h("a", { href, title: engine.name }, engine.name)),
    h("td.state-cell", stateBadge(engine)),
    h("td.role-cell", engine.role),
    h("td.layout-cell", engine.role && layout(engine.parallel)),
    h("td.hosts-cell", hosts),
    h("td.age-cell", age),
    h("td.note-cell", { class: troubled && "troubled" }, note));
}
