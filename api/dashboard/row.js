// One engine's row in the fleet.

import { h } from "./dom.js";
import { stateBadge, unconfirmedNote } from "./components.js";
import { engineLink } from "./route.js";
import { age, layout, shortList, stateReason } from "./format.js";

export const COLUMNS = ["engine", "state", "role", "layout", "hosts", "age", "note"];

export const isOpen = ({ route }, engine) => [route.engine, route.producer, route.consumer].includes(engine.name);

// A summary never changes, so an engine's row is made again only when its note, age or link has.
const rows = new WeakMap();

export function row(view, engine) {
  const { ns, q, state, pool, host } = view.route;
  const context = {
    note: noteOf(view, engine),
    troubled: view.findings.troubles.has(engine.name),
    open: isOpen(view, engine),
    age: engine.state === "down" ? "" : age(engine.started_at),
  };
  const stamp = [...Object.values(context), ns, q, state, pool, host].join("\n");
  if (rows.get(engine)?.stamp !== stamp) rows.set(engine, { stamp, row: makeRow(view, engine, context) });
  return rows.get(engine).row;
}

function noteOf(view, engine) {
  const restart = view.findings.restarts.get(engine.name);
  return [
    unconfirmedNote(view, engine),
    stateReason(engine),
    engine.state === "ready" && view.findings.troubles.get(engine.name)?.code.replaceAll("_", " "),
    restart && (restart.times > 1 ? `${restart.times} restarts` : "restarted"),
    ...engine.warnings.map((warning) => (warning === "engine_id_reused" ? "engine id reused" : warning)),
  ].filter(Boolean).join(" · ");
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
