// An engine's ranks: a row for each DP rank and stage, and the hosts that hold them.

import { h } from "./dom.js";
import { placeholder } from "./components.js";
import { count, rankKey, rankName, shortList } from "./format.js";

const MAX_HOSTS = 16;
const LEGEND = { present: "present", unready: "not ready", missing: "missing", spare: "need not register" };

const range = (n) => Array.from({ length: n }, (_, i) => i);

export function rankGrid(view, engine) {
  if (engine.workerless) return h("p.quiet", "It is workerless: it can be routed to, and publishes no ranks.");
  if (engine.state === "down") return h("p.quiet", "None is registered.", engine.hosts.length > 0 && ` They were on ${shortList(engine.hosts, 4)}.`);
  const reply = view.session.ranks(engine);
  if (reply.value?.engine.boot_id !== engine.boot_id) return placeholder(reply);
  const { parallel } = engine;
  const present = new Map(reply.value.ranks.map((worker) => [rankKey(worker.rank), worker]));
  // The reply's own summary, so that the grid is of one moment.
  const { missing, state } = reply.value.engine;
  const absent = new Set(missing.map(rankKey));
  const kinds = new Set();
  const cell = (rank) => {
    const worker = present.get(rankKey(rank));
    const kind = worker ? (worker.ready ? "present" : "unready") : absent.has(rankKey(rank)) || state === "down" ? "missing" : "spare";
    const label = `${rankName(parallel, rank)}: ${LEGEND[kind]}${worker ? ` on ${worker.host}, ${portsOf(worker)}` : ""}`;
    kinds.add(kind);
    return h("span.rank", { class: kind, role: "img", title: label }, parallel.pcp > 1 ? `${rank.tp}.${rank.pcp}` : rank.tp);
  };
  const rows = range(parallel.dp).flatMap((dp) => range(parallel.pp).map((pp) => [
    h("span.quiet", rankName(parallel, { dp, pp }, ["dp", "pp"]) || "tp"),
    h("div", range(parallel.tp).map((tp) => range(parallel.pcp).map((pcp) => cell({ dp, pp, tp, pcp })))),
  ]));
  return [
    h("div.ranks", rows),
    kinds.size > 1 && h("p.legend", Object.keys(LEGEND).map((kind) => kinds.has(kind) && h("span", h("i.rank", { class: kind }), LEGEND[kind]))),
    present.size > 0 && hostTable(parallel, reply),
  ];
}

const portsOf = (worker) => Object.entries(worker.ports).map(([name, port]) => `${name} ${port}`).join(", ");

function hostTable(parallel, { value, error }) {
  const hosts = [...Map.groupBy(value.ranks, (worker) => worker.host)];
  const rows = hosts.slice(0, MAX_HOSTS).map(([host, workers]) => {
    const [lowest] = workers.filter((worker) => worker.remaining_seconds !== undefined).sort((a, b) => a.remaining_seconds - b.remaining_seconds);
    const lease = lowest && !error ? `${Math.max(lowest.remaining_seconds, 0)}s of ${lowest.ttl_seconds}s` : "unknown";
    return h("tr", h("td", host), h("td", `${workers.length}, from ${rankName(parallel, workers[0].rank)}`), h("td", lease));
  });
  return [
    h("table.facts", h("thead", h("tr", ["host", "ranks", "lease left"].map((name) => h("th", name)))), h("tbody", rows)),
    hosts.length > MAX_HOSTS && h("p.quiet", `and ${count(hosts.length - MAX_HOSTS, "more host")}`),
  ];
}
