// The registry's findings, as `kvregistry doctor` lists them.

import { withCommands } from "./command.js";
import { h } from "./dom.js";
import { engineAnchor, folded, inlineList, moment } from "./components.js";
import { sentence } from "./format.js";
import { pairLink } from "./route.js";

export const TONES = { critical: "bad", warning: "warn", info: "info" };
const SHOWN = 8;
const NOTHING = { findings: [], restarts: [] };
const indexes = new WeakMap();

/** Arranges a reply for the views: troubles are by engine, and leave out what is only worth knowing. */
export function indexFindings(reply = NOTHING) {
  if (!indexes.has(reply)) {
    const { grave = [], notes = [] } = Object.groupBy(reply.findings, ({ severity }) => (severity === "info" ? "notes" : "grave"));
    const own = grave.filter(({ code }) => code !== "model_cannot_serve");
    indexes.set(reply, {
      all: reply.findings, grave, notes, rollouts: reply.rollouts ?? [],
      byModel: Map.groupBy(grave.filter(({ model }) => model), ({ model }) => model),
      troubles: new Map(own.toReversed().flatMap((finding) => finding.engines.map((name) => [name, finding]))),
      restarts: new Map(reply.restarts.map((restart) => [restart.engine, restart])),
    });
  }
  return indexes.get(reply);
}

export const findingsOf = (view, ...engines) =>
  view.findings.all.filter((finding) => engines.some(({ name }) => finding.engines.includes(name)));

export function findingList(view, key, findings) {
  const [shown, more] = folded(view, key, findings, SHOWN);
  return findings.length > 0 && [h("ul.findings", { key, "aria-label": "Findings" }, shown.map((finding) => item(view, finding))), more];
}

function item(view, { code, severity, detail, advice, engines, model, producer, consumer, since }) {
  const key = `${code} ${model ?? ""} ${engines[0]} ${engines.length === 1 ? detail : ""}`;
  // A name keeps its spelling at the start of a sentence.
  const named = engines.some((name) => detail.startsWith(name)) || (model && detail.startsWith(model));
  return h("li", { key, class: TONES[severity] },
    h("div", named ? `${detail}.` : sentence(detail)),
    h("div.quiet", withCommands(advice)),
    h("div.quiet.meta",
      engines.length > 0 && h("span", inlineList(view, key, engines, 3, (name) => engineAnchor(view, { name }))),
      producer && h("a", { href: pairLink(view.route, producer, consumer) }, `${producer} → ${consumer}`),
      since && moment(since)));
}
