// The panel when nothing is open: what is wrong, and what restarted.

import { h } from "./dom.js";
import { MAX_HISTORIES, MAX_PLANS } from "./findings.js";
import { missingSidesText, needsAttention } from "./groups.js";
import { ago, engineAnchor, section } from "./components.js";
import { link, pairLink } from "./route.js";
import { conflictText, modelName, number, sentence, shortList, stateReason, warningText } from "./format.js";

const MAX_PER_KIND = 6;

export function overview(view) {
  if (!view.session.fleet.synced) return h("p.quiet", "What needs attention will be listed here.");
  return [section("Needs attention", problems(view)), section("Restarted in the last hour", restarts(view))];
}

const item = (tone, key, title, detail) => h("li", { key, class: tone }, h("div", title), h("div.quiet", detail));

function firstFew(things, noun, describe) {
  const rest = things.length - MAX_PER_KIND;
  return [...things.slice(0, MAX_PER_KIND).map(describe), ...(rest > 0 ? [h("li.quiet", { key: noun }, `and ${number(rest)} more ${noun}`)] : [])];
}

function problems(view) {
  const { groups, mismatches, route, session } = view;
  const engines = groups.flatMap((group) => group.engines);
  const inState = (state, tone) =>
    firstFew(engines.filter((e) => e.state === state && needsAttention(e)), state, (e) =>
      item(tone, `${state} ${e.name}`, [engineAnchor(view, e), ` is ${state}`], sentence([stateReason(e, 4), e.hosts.length > 0 && `seen on ${shortList(e.hosts, 2)}`].filter(Boolean).join("; "))));
  const items = [
    ...firstFew(groups.filter((group) => group.lacks.length > 0), "groups that cannot serve", (group) =>
      item("bad", group.key, [h("a", { href: link(route, { q: modelName(group.model), state: "" }) }, modelName(group.model)), ` has ${missingSidesText(group)}`], "No request can be routed through this group.")),
    ...firstFew(mismatches.found, "kinds of pair", ({ producer, consumer, pairs, reasons }) =>
      item("bad", `pair ${producer.name} ${consumer.name}`,
        [h("a", { href: pairLink(route, producer.name, consumer.name) }, `${producer.name} → ${consumer.name}`), " cannot pair", pairs > 1 && ` (${number(pairs)} such pairs)`],
        reasons[0].detail)),
    ...inState("incomplete", "warn"),
    ...inState("down", "bad"),
    ...inState("unready", "warn"),
    ...firstFew(engines.filter((e) => e.state !== "down" && e.warnings.length > 0), "with warnings", (e) =>
      item("warn", `warned ${e.name}`, [engineAnchor(view, e), e.warnings.includes("engine_id_reused") ? " reuses an engine id" : " has a warning"], e.warnings.map(warningText).join(" "))),
    ...firstFew(session.conflicts(), "conflicts", (conflict) =>
      item("warn", `conflict ${conflict.value} ${conflict.engines[0]}`, conflictText(conflict), "Peers may reach the wrong engine.")),
  ];
  const sure = session.live && session.fleet.settled && !mismatches.pending;
  return [
    items.length > 0 ? h("ul.findings", items) : h("p.quiet", sure ? "Nothing." : "Nothing so far."),
    mismatches.partial && h("p.quiet", `Only the first ${MAX_PLANS} kinds of pair were checked.`),
  ];
}

function restarts(view) {
  const { found, pending, partial } = view.restarts;
  const items = [...found.values()].map(({ engine, previous, times }) => {
    const ending = previous.reason === "superseded" ? "was replaced while it still held a lease" : previous.reason === "evicted" ? "was evicted" : previous.reason;
    return item("info", engine.name, [engineAnchor(view, engine), " ", ago(engine.started_at), times > 1 && [", ", h("b", `${times} times`)]], `The boot before ${ending}.`);
  });
  return [
    items.length > 0 ? h("ul.findings", items) : h("p.quiet", pending ? "None so far." : "None."),
    partial && h("p.quiet", `Only the ${MAX_HISTORIES} newest boots were checked.`),
  ];
}
