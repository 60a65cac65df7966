// The panel when nothing is open: what is wrong, what serves, and what happened.

import { h } from "./dom.js";
import { engineAnchor, foldButton, folded, moment, placeholder, quoted, section } from "./components.js";
import { findingList } from "./findings.js";
import { count } from "./format.js";
import { poolList, rollouts } from "./pools.js";
import { link } from "./route.js";
import { timeline } from "./timeline.js";

const SHOWN = 6;
const ENDINGS = { superseded: "was replaced while it still held a lease", evicted: "was evicted" };

export function overview(view) {
  if (!view.session.fleet.synced) return h("p.quiet", "What needs attention will be listed here.");
  const unlessEmpty = (title, content) => content.length > 0 && section(title, content);
  return [
    section("Needs attention", problems(view)),
    unlessEmpty("Rollouts", rollouts(view)),
    section("Pools", poolList(view)),
    unlessEmpty("Cordons", cordons(view)),
    unlessEmpty("Other namespaces", elsewhere(view)),
    unlessEmpty("Restarted in the last hour", restarts(view)),
    section("Events", timeline(view)),
  ];
}

function list(view, label, things, describe) {
  const [shown, more] = folded(view, label, things, SHOWN);
  return shown.length > 0 ? [h("ul.findings", { "aria-label": label }, shown.map(describe)), more] : [];
}

const item = (tone, key, title, detail) => h("li", { key, class: tone }, h("div", title), detail && h("div.quiet", detail));

function problems(view) {
  const { session, findings } = view;
  const reply = session.findings();
  if (!reply.value) return placeholder(reply);
  const sure = session.live && session.fleet.settled && !reply.error;
  const { grave = [], notes = [] } = Object.groupBy(findings.all, ({ severity }) => (severity === "info" ? "notes" : "grave"));
  return [
    grave.length === 0 && h("p.quiet", sure ? "Nothing stops or endangers serving." : "Nothing so far."),
    findingList(view, "findings", grave),
    notes.length > 0 && h("div.notes", { key: "notes" }, foldButton(view, "notes", `${count(notes.length, "thing")} worth knowing`), view.unfolded.has("notes") && findingList(view, "all notes", notes)),
  ];
}

const cordons = (view) => list(view, "Cordons", view.session.cordons(), ({ host, reason, by, at }) =>
  item("info", host, [h("a", { href: link(view.route, { q: host, state: "" }) }, host), reason && [": ", quoted(reason)]], [moment(at), by && `, by ${by}`]));

function elsewhere(view) {
  const troubled = (view.session.namespaces()?.namespaces ?? []).filter(({ name, findings }) => name !== view.session.namespace && (findings?.critical || findings?.warning));
  troubled.sort((a, b) => Boolean(b.findings.critical) - Boolean(a.findings.critical));
  return list(view, "Other namespaces", troubled, ({ name, findings: { critical = 0, warning = 0 } }) =>
    item(critical > 0 ? "bad" : "warn", name, [h("a", { href: link({}, { ns: name }) }, name), ` has ${count(critical + warning, "finding")}`]));
}

const restarts = (view) => list(view, "Restarts", [...view.findings.restarts.values()], ({ engine, times, last_at, after }) =>
  item("info", engine, [engineAnchor(view, { name: engine }), times > 1 && [" ", h("b", `${times} times`), ", last"], " at ", moment(last_at)], after && `The boot before ${ENDINGS[after] ?? after}.`));
