// The fleet: a count for each state, and a table for each group.

import { caveat } from "./answer.js";
import { command } from "./command.js";
import { h } from "./dom.js";
import { SIDES, servesAs, wasShutDown } from "./groups.js";
import { foldButton, inlineList } from "./components.js";
import { attentionSummary } from "./overview.js";
import { filterLink, link } from "./route.js";
import { COLUMNS, isOpen, row } from "./row.js";
import { isExact, select } from "./selection.js";
import { token } from "./token.js";
import { UNKNOWN_MODEL, count, number, shortID, shortWeights } from "./format.js";

const STATES = ["ready", "incomplete", "unready", "draining", "down"];
// A large group would otherwise bury the ones below it.
const FOLDED_ROWS = 30;

export function fleetTable(view) {
  const { route } = view;
  if (!view.session.fleet.synced) return h("p.empty", "Nothing has been read from the registry yet.");
  const selection = select(view);
  const { exact, elsewhere, scope, replies, fits } = selection;
  const best = new Set(exact.map(({ name }) => view.engines.get(name)));
  const tables = view.groups.flatMap((group) => {
    const engines = group.engines.filter((engine) => (!route.state || engine.state === route.state) && fits(engine) && !best.has(engine));
    return engines.length > 0 ? engineTable(view, group.key, groupHead(view, group), engines) : [];
  });
  if (best.size > 0) tables.unshift(engineTable(view, "exact", h("h2", matchTitle(exact[0])), [...best]));
  const failing = replies.find((reply) => reply.failing || reply.error);
  return [
    attentionSummary(view),
    stateFilters(view),
    h("div", { key: "notices" },
      scope && h("p.notice.info", `Only the engines ${scope.title}. `, h("a", { href: filterLink(route) }, "Show all")),
      failing && caveat(failing),
      elsewhere.length > 0 && otherNamespaces(view, elsewhere)),
    tables.length > 0 ? tables : !failing && h("p.empty", emptyMessage(view, selection)),
  ];
}

const matchTitle = ({ by, earlier_boot: boot }) =>
  (boot ? `Found by the earlier boot ${shortID(boot.boot_id)}, which is over: ${boot.reason}` : `Found by ${by.replace("_", " ")}`);

const otherNamespaces = (view, matches) =>
  h("p.notice.info.elsewhere", "In other namespaces: ", inlineList(view, "elsewhere", matches, 3, (match) =>
    h("a", { class: isExact(match) && "exact", href: link({}, { ns: match.namespace, engine: match.name }) },
      `${match.namespace}/${match.name}`)));

function emptyMessage({ engines, session, route }, { elsewhere, replies, fits }) {
  if (replies.some(({ value }) => !value)) return "Loading…";
  const hidden = [...engines.values()].filter(fits).length;
  if (hidden > 0) {
    return [`None is ${route.state}. `, h("a", { href: link(route, { state: "" }) }, `Show ${count(hidden, "engine")} in other states`)];
  }
  if (elsewhere.some(isExact)) return `It is not in namespace ${session.namespace}, but in the one above.`;
  if (engines.size > 0) return ["No engine matches here. ", h("a", { href: filterLink(route) }, "Show all")];
  if (!session.fleet.settled) return "No engine is known yet. The registry is unsettled, so that proves nothing.";
  return [
    `Namespace ${session.namespace} has no engines. To add one, put an agent in front of its command:`,
    command(`kvregistry agent -n ${session.namespace} -- vllm serve …`, { class: "block" }),
    token() && ["The agent needs a worker token in ", h("code", "KVREGISTRY_TOKEN"), "."],
  ];
}

function stateFilters({ engines, route }) {
  const byState = Map.groupBy(engines.values(), (engine) => engine.state);
  const filter = (state, n) =>
    h("a", { href: link(route, { state }), class: n > 0 ? state : "none", "aria-current": route.state === state && "true" },
      h("b", number(n)), " ", state || "all");
  return h("nav.filters", { key: "filters", "aria-label": "Filter by state" },
    filter("", engines.size), STATES.map((state) => filter(state, byState.get(state)?.length ?? 0)));
}

function groupHead(view, { model, engines, gone }) {
  const side = (name) => {
    const members = engines.filter((engine) => servesAs(engine, name) && !wasShutDown(engine));
    return h("span.side", h("b", number(members.filter(({ state }) => state === "ready").length)), `/${number(members.length)} ${name}`);
  };
  const findings = view.findings.byModel.get(model.name) ?? [];
  const stalled = findings.some(({ code }) => code === "model_cannot_serve") && !(gone && engines.every(wasShutDown));
  const names = new Set(engines.map(({ name }) => name));
  const unpaired = findings.filter(({ code }) => code === "unpaired")
    .flatMap((finding) => finding.engines).filter((name) => names.has(name));
  return [
    h("h2", model.name || UNKNOWN_MODEL,
      model.revision && [" ", h("code", model.revision)], model.weights && [" ", h("code", `weights ${shortWeights(model.weights)}`)]),
    stalled ? h("span.lack", "cannot serve") : unpaired.length > 0 && h("span.lack", `${number(unpaired.length)} in no pool`),
    h("span.sides", SIDES.map(side), " ready"),
  ];
}

function engineTable(view, key, head, engines) {
  return h("section.group", { key, class: key === "exact" ? key : "" },
    h("div.head", head),
    h("table",
      h("thead", h("tr", COLUMNS.map((column) => h("th", { class: `${column}-cell`, scope: "col" }, column)))),
      h("tbody", (view.unfolded.has(key) ? engines : mostRelevant(view, engines)).map((engine) => row(view, engine)))),
    engines.length > FOLDED_ROWS && h("div.more", foldButton(view, key, `Show all ${number(engines.length)}`)));
}

/** Picks the rows that matter most, but keeps the order, so that a row does not jump when its state changes. */
function mostRelevant(view, engines) {
  const { troubles, restarts } = view.findings;
  const unusual = (e) => (e.state !== "ready" && !wasShutDown(e)) || restarts.has(e.name);
  const priority = (e) => [isOpen(view, e), troubles.has(e.name), unusual(e), !wasShutDown(e), true].indexOf(true);
  const picked = new Set(Object.values(Object.groupBy(engines, priority)).flat().slice(0, FOLDED_ROWS));
  return engines.filter((engine) => picked.has(engine));
}
