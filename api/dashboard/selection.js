// Which engines the URL's filters select. A search asks the registry what its text stands for,
// as `kvregistry explain` does, and also filters the fleet by its words.

import { modelName } from "./format.js";

const texts = new WeakMap();

function textOf(engine) {
  if (!texts.has(engine)) {
    const parts = [
      engine.name, engine.boot_id, engine.endpoint, engine.bootstrap?.host, modelName(engine.model), engine.model.weights, ...engine.hosts,
      ...(engine.nodes ?? []).flatMap((node) => [node.name, ...(node.addresses ?? [])]),
      ...engine.replicas.map((replica) => replica.engine_id),
      ...Object.entries(engine.labels ?? {}).map(([key, value]) => `${key}=${value}`),
    ];
    texts.set(engine, parts.join("\n").toLowerCase());
  }
  return texts.get(engine);
}

export const isExact = (match) => match.by !== "part_of_name";
export const membersOf = (pool) => [...pool.prefill, ...pool.decode];

/** A pool or a host, whose engines only the registry can name. */
function scopeOf({ session, route: { pool, host } }) {
  if (pool) {
    const reply = session.pools();
    return { title: `of pool ${pool}`, reply, names: new Set(reply.value?.pools.filter(({ id }) => id === pool).flatMap(membersOf)) };
  }
  if (!host) return undefined;
  const reply = session.enginesOn(host);
  return { title: `on host ${host}`, reply, names: new Set(reply.value?.engines.map(({ name }) => name)) };
}

/**
 * Returns the registry's exact matches in this namespace, which no filter hides, and its matches elsewhere.
 * fits tests an engine for all filters but the state. replies are those that the result depends on.
 */
export function select(view) {
  const { session, route } = view;
  const words = route.q.toLowerCase().split(/\s+/).filter(Boolean);
  const found = session.matches(route.q);
  const { here = [], elsewhere = [] } = Object.groupBy(found.value?.matches ?? [], ({ namespace }) =>
    (namespace === session.namespace ? "here" : "elsewhere"));
  const scope = scopeOf(view);
  return {
    exact: here.filter((match) => isExact(match) && view.engines.has(match.name)),
    elsewhere: elsewhere.toSorted((a, b) => isExact(b) - isExact(a)),
    scope,
    replies: [found, scope?.reply, session.downEngines()].filter(Boolean),
    fits: (engine) => (!scope || scope.names.has(engine.name)) && words.every((word) => textOf(engine).includes(word)),
  };
}
