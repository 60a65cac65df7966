// The panel when nothing is open: what is wrong, what serves, and what happened.

import { uncordon } from "./actions.js";
import { answered, caveat } from "./answer.js";
import { actionButton } from "./confirm.js";
import { h } from "./dom.js";
import { engineAnchor, foldButton, folded, moment, quoted, section } from "./components.js";
import { TONES, findingList } from "./findings.js";
import { count, number } from "./format.js";
import { poolList } from "./pools.js";
import { filterLink, link, subjectOf } from "./route.js";
import { routerList } from "./routers.js";
import { timeline } from "./timeline.js";

const SHOWN = 6;
const ENDINGS = { superseded: "was replaced while it still held a lease", evicted: "was evicted" };

export function overview(view) {
  if (!view.session.fleet.synced) return h("p.quiet", "What needs attention will be listed here.");
  const { session } = view;
  // These sections are left out when empty, unless that may be for want of an answer.
  const optional = (title, content, reply) =>
    (content.length > 0 || Boolean(reply?.failing)) && section(title, reply && caveat(reply), content);
  return [
    section("Needs attention", answered(session.findings(), () => problems(view))),
    optional("Rollouts", rollouts(view)),
    optional("Routers", routerList(view), session.feeds()),
    section("Pools", poolList(view)),
    optional("Cordons", cordons(view), session.cordons()),
    optional("Other namespaces", elsewhere(view), session.namespaces()),
    optional("Restarted in the last hour", restarts(view)),
    section("Events", timeline(view)),
  ];
}

function allClear({ session }) {
  const sure = session.live && session.fleet.settled && !session.findings().error && !session.findings().late;
  return sure ? "Nothing stops or endangers serving." : "Nothing so far.";
}

/** On a narrow screen the overview is below the fleet, and this line leads there. */
export function attentionSummary(view) {
  if (subjectOf(view.route)) return false;
  const { grave } = view.findings;
  const reply = view.session.findings();
  let text = grave.length > 0 ? `${count(grave.length, "finding")}: ${grave[0].detail}` : allClear(view);
  if (!reply.value || reply.failing) text = "No answer yet on findings.";
  const onclick = () => document.getElementById("panel").scrollIntoView();
  return h("button.notice.summary", { key: "summary", class: TONES[grave[0]?.severity], onclick }, h("span", text), h("b", "Overview ↓"));
}

function list(view, label, things, describe) {
  const [shown, more] = folded(view, label, things, SHOWN);
  return shown.length > 0 ? [h("ul.findings", { key: label, "aria-label": label }, shown.map(describe)), more] : [];
}

const item = (tone, key, title, detail) => h("li", { key, class: tone }, h("div", title), detail && h("div.quiet", detail));

function problems(view) {
  const { grave, notes } = view.findings;
  return [
    grave.length === 0 && h("p.quiet", allClear(view)),
    findingList(view, "findings", grave),
    notes.length > 0 && h("div.notes", { key: "notes" },
      foldButton(view, "notes", `${count(notes.length, "thing")} worth knowing`),
      view.unfolded.has("notes") && findingList(view, "all notes", notes)),
  ];
}

const rollouts = (view) => view.findings.rollouts.map(({ model, release, engines, updated, ready }) =>
  h("div.rollout", { key: model },
    h("div", h("b", model), `: ${number(updated)} of ${number(engines)} engines run ${release}, `,
      `and ${number(ready)} of those ${ready === 1 ? "is" : "are"} ready.`),
    h("progress", { max: engines, value: ready, "aria-label": `Rollout of ${model}` })));

const cordons = (view) => list(view, "Cordons", view.session.cordons().value?.cordons ?? [], (cordon) => {
  const { host, reason, by, at } = cordon;
  return h("li.info.with-action", { key: host },
    h("div",
      h("div", h("a", { href: filterLink(view.route, { host }) }, host), reason && [": ", quoted(reason)]),
      h("div.quiet", moment(at), by && `, by ${by}`)),
    actionButton(view, uncordon(view.session.namespace, cordon)));
});

function elsewhere(view) {
  const troubled = (view.session.namespaces().value?.namespaces ?? [])
    .filter(({ name, findings }) => name !== view.session.namespace && (findings?.critical || findings?.warning))
    .sort((a, b) => Boolean(b.findings.critical) - Boolean(a.findings.critical));
  return list(view, "Other namespaces", troubled, ({ name, findings: { critical = 0, warning = 0 } }) =>
    item(critical > 0 ? "bad" : "warn", name,
      [h("a", { href: link({}, { ns: name }) }, name), ` has ${count(critical + warning, "finding")}`]));
}

const restarts = (view) => list(view, "Restarts", [...view.findings.restarts.values()], ({ engine, times, last_at, after }) =>
  item("info", engine,
    [engineAnchor(view, { name: engine }), times > 1 && [" ", h("b", `${times} times`), ", last"], " at ", moment(last_at)],
    after && `The boot before ${ENDINGS[after] ?? after}.`));
