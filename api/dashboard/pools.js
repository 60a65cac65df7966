// The pools that serve each model, and how far a rollout has come.

import { h } from "./dom.js";
import { folded, placeholder } from "./components.js";
import { modelName, number, shortWeights } from "./format.js";
import { link } from "./route.js";

const SHOWN = 8;

export function poolList(view) {
  const reply = view.session.pools();
  if (!reply.value) return placeholder(reply);
  const [shown, more] = folded(view, "pools", reply.value.pools, SHOWN);
  if (shown.length === 0) return h("p.quiet", "No ready engines form a pool.");
  const rows = shown.map(({ id, model, revision, weights, prefill, decode }) => {
    const name = modelName({ name: model, revision });
    return h("tr", { key: id },
      h("td", h("a", { href: link(view.route, { q: name, state: "" }) }, name), " ", h("code.quiet", id), weights && h("div.quiet", `weights ${shortWeights(weights)}`)),
      h("td", number(prefill.length)), h("td", number(decode.length)));
  });
  return [h("table.facts.pools", h("thead", h("tr", ["pool", "prefill", "decode"].map((name) => h("th", name)))), h("tbody", rows)), more];
}

// A revision names the weights, where there is one.
const checkpointOf = ({ revision, weights }) => (weights && (!revision || revision === "main") ? `weights ${shortWeights(weights)}` : revision);
const releaseOf = ({ model, kv }) => [checkpointOf(model), kv?.engine_version && `version ${kv.engine_version}`].filter(Boolean).join(", ") || "no revision";

/** A model is being rolled out while its live engines differ in revision, weights or engine version. It goes to the one that came last. */
export function rollouts(view) {
  const live = view.groups.flatMap((group) => group.engines).filter((engine) => engine.state !== "down" && !engine.provisional);
  return [...Map.groupBy(live, (engine) => engine.model.name)].flatMap(([model, engines]) => {
    const releases = [...Map.groupBy(engines, releaseOf)];
    if (releases.length < 2) return [];
    const began = ([, members]) => members.reduce((first, engine) => Math.min(first, engine.generation), Infinity);
    const [target, members] = releases.reduce((latest, release) => (began(release) > began(latest) ? release : latest));
    const ready = members.filter((engine) => engine.state === "ready").length;
    return h("div.rollout", { key: model },
      h("div", h("b", model), `: ${number(members.length)} of ${number(engines.length)} engines run ${target}, and ${number(ready)} of those ${ready === 1 ? "is" : "are"} ready.`),
      h("progress", { max: engines.length, value: ready, "aria-label": `Rollout of ${model}` }));
  });
}
