import { modelName } from "./format.js";

const texts = new WeakMap();

function textOf(engine) {
  if (!texts.has(engine)) {
    const parts = [
      engine.name, engine.boot_id, engine.endpoint, engine.bootstrap?.host, modelName(engine.model), ...engine.hosts,
      ...engine.replicas.map((replica) => replica.engine_id),
      ...Object.entries(engine.labels ?? {}).map(([key, value]) => `${key}=${value}`),
    ];
    texts.set(engine, parts.join("\n").toLowerCase());
  }
  return texts.get(engine);
}

/** Returns a test for the engines that are in the state and have every word of the query. */
export function matcher({ q, state }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  return (engine) => (!state || engine.state === state) && words.every((word) => textOf(engine).includes(word));
}
