// The pools that serve each model.

import { answered } from "./answer.js";
import { h } from "./dom.js";
import { folded } from "./components.js";
import { layout, modelName, number, shortWeights } from "./format.js";
import { filterLink } from "./route.js";
import { membersOf } from "./selection.js";

const SHOWN = 8;

const nameOf = ({ model, revision }) => modelName({ name: model, revision });

export const poolList = (view) => answered(view.session.pools(), ({ pools }) => {
  const [shown, more] = folded(view, "pools", pools, SHOWN);
  if (shown.length === 0) return h("p.quiet", "No ready engines form a pool.");
  const namesakes = Map.groupBy(pools, (pool) => `${nameOf(pool)} ${pool.weights}`);
  const rows = shown.map((pool) => {
    const traits = distinctions(view, pool, namesakes.get(`${nameOf(pool)} ${pool.weights}`));
    return h("tr", { key: pool.id },
      h("td", h("a", { href: filterLink(view.route, { pool: pool.id }) }, nameOf(pool)), " ", h("code.quiet", pool.id),
        [pool.weights && `weights ${shortWeights(pool.weights)}`, ...traits].map((trait) => trait && h("div.quiet", trait))),
      h("td", number(pool.prefill.length)), h("td", number(pool.decode.length)));
  });
  return [h("table.facts.pools", h("thead", h("tr", ["pool", "prefill", "decode"].map((name) => h("th", name)))), h("tbody", rows)), more];
});

const fieldsOf = ({ connector, features, parallel, model, kv }) => [
  ["connector", connector], ["features", features?.join("+")], ["layout", layout(parallel)],
  ...Object.entries({ model, kv }).flatMap(([part, values]) =>
    Object.entries(values ?? {}).map(([key, value]) => [`${part}.${key}`, value])),
];

/** Each field's values among a pool's engines. */
function valuesIn(view, pool) {
  const fields = membersOf(pool).map((name) => view.engines.get(name)).filter(Boolean).flatMap(fieldsOf);
  const byField = Map.groupBy(fields.filter(([, value]) => value !== undefined), ([field]) => field);
  return new Map([...byField].map(([field, pairs]) => [field, [...new Set(pairs.map(([, value]) => value))].sort().join(", ")]));
}

/** Says in what a pool differs from others of its name. The first few of those are enough to tell. */
function distinctions(view, pool, namesakes) {
  if (namesakes.length < 2) return [];
  const [own, ...others] = [pool, ...namesakes.slice(0, SHOWN)].map((each) => valuesIn(view, each));
  const fields = new Set([own, ...others].flatMap((values) => [...values.keys()]));
  const differing = [...fields].filter((field) => others.some((values) => values.get(field) !== own.get(field)));
  return differing.map((field) => `${field} ${own.get(field) ?? "not given"}`);
}
