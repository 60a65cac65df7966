// An engine's ranks: a row for each DP rank and stage, and the hosts that hold them.

import { caveat } from "./answer.js";
import { h } from "./dom.js";
import { foldButton, folded, inlineList } from "./components.js";
import { rankKey, rankName } from "./format.js";

const MAX_HOSTS = 16;
// More rows than this scroll, so those with a gap then come first.
const VISIBLE_ROWS = 10;
const LEGEND = { present: "present", unready: "not ready", missing: "missing", spare: "need not register" };

// The rank that was tapped last, as "boot rank".
let picked = "";

const range = (n) => Array.from({ length: n }, (_, i) => i);

export function rankGrid(view, engine) {
  if (engine.workerless) return h("p.quiet", "It is workerless: it can be routed to, and publishes no ranks.");
  if (engine.state === "down") {
    const hosts = engine.hosts.length > 0 && [" They were on ", inlineList(view, `hosts ${engine.name}`, engine.hosts, 4)];
    return h("p.quiet", "None is registered.", hosts);
  }
  const reply = view.session.ranks(engine);
  if (reply.value?.engine.boot_id !== engine.boot_id) return caveat(reply) || h("p.quiet", "Loading…");
  const { parallel } = engine;
  const present = new Map(reply.value.ranks.map((worker) => [rankKey(worker.rank), worker]));
  // The reply's own summary, so that the grid is of one moment.
  const { missing, state } = reply.value.engine;
  const absent = new Set(missing.map(rankKey));
  const describe = (rank) => {
    const worker = present.get(rankKey(rank));
    const kind = worker ? (worker.ready ? "present" : "unready") : absent.has(rankKey(rank)) || state === "down" ? "missing" : "spare";
    const label = `${rankName(parallel, rank)}: ${LEGEND[kind]}${worker ? ` on ${worker.host}, ${portsOf(worker)}` : ""}`;
    return { id: `${engine.boot_id} ${rankKey(rank)}`, kind, label, text: parallel.pcp > 1 ? `${rank.tp}.${rank.pcp}` : rank.tp };
  };
  const rows = range(parallel.dp).flatMap((dp) => range(parallel.pp).map((pp) => ({
    name: rankName(parallel, { dp, pp }, ["dp", "pp"]) || "tp",
    cells: range(parallel.tp).flatMap((tp) => range(parallel.pcp).map((pcp) => describe({ dp, pp, tp, pcp }))),
  })));
  const hasGap = ({ cells }) => cells.some(({ kind }) => kind === "missing" || kind === "unready");
  if (rows.length > VISIBLE_ROWS) rows.sort((a, b) => hasGap(b) - hasGap(a));
  const all = rows.flatMap(({ cells }) => cells);
  const kinds = new Set(all.map(({ kind }) => kind));
  const listKey = `ranks ${engine.name}`;
  return [
    h("div", caveat(reply)),
    h("div.ranks", rows.map(({ name, cells }) => [h("span.quiet", name), h("div", cells.map((rank) => cell(view, rank)))])),
    kinds.size > 1 && h("p.legend",
      Object.keys(LEGEND).map((kind) => kinds.has(kind) && h("span", h("i.rank", { class: kind }), LEGEND[kind]))),
    h("ul.lines", { key: "lines" }, all.filter(({ id }) => view.unfolded.has(listKey) || id === picked).map(({ label }) => h("li", label))),
    h("div", { key: "list" }, foldButton(view, listKey, "List the ranks")),
    present.size > 0 && hostTable(view, engine, reply),
  ];
}

function cell(view, { id, kind, label, text }) {
  const onclick = () => {
    picked = id;
    view.redraw();
  };
  return h("span.rank", { class: kind, role: "img", title: label, onclick }, text);
}

const portsOf = (worker) => Object.entries(worker.ports).map(([name, port]) => `${name} ${port}`).join(", ");

function hostTable(view, { name, parallel }, { value, error }) {
  const [hosts, more] = folded(view, `hosts ${name}`, [...Map.groupBy(value.ranks, (worker) => worker.host)], MAX_HOSTS);
  const rows = hosts.map(([host, workers]) => {
    const [lowest] = workers.filter((worker) => worker.remaining_seconds !== undefined)
      .sort((a, b) => a.remaining_seconds - b.remaining_seconds);
    const lease = lowest && !error ? `${Math.max(lowest.remaining_seconds, 0)}s of ${lowest.ttl_seconds}s` : "unknown";
    return h("tr", h("td", host), h("td", `${workers.length}, from ${rankName(parallel, workers[0].rank)}`), h("td", lease));
  });
  return [
    h("table.facts", h("thead", h("tr", ["host", "ranks", "lease left"].map((title) => h("th", title)))), h("tbody", rows)),
    more,
  ];
}
