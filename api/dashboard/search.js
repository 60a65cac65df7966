// A search asks the registry what the text stands for, as `kvregistry explain` does, and also filters the fleet by its words.

import { call, resolvePath } from "./api.js";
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

/** Returns a test for the engines that are in the state and have every word of the query. */
export function matcher({ q, state }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  return (engine) => (!state || engine.state === state) && words.every((word) => textOf(engine).includes(word));
}

const isExact = (match, namespace) => match.namespace === namespace && match.by !== "part_of_name";

/** Returns what the registry has found so far, in this namespace and in others. */
export function resolved({ session, route }) {
  const matches = session.matches(route.q.trim());
  return { exact: matches.filter((match) => isExact(match, session.namespace)), elsewhere: matches.filter((match) => match.namespace !== session.namespace) };
}

/** Waits for the name of the engine that the text stands for. It is undefined if there is none, or no answer. */
export async function bestMatch(namespace, text) {
  const reply = text.trim() && (await call("GET", resolvePath(text.trim())).catch(() => null));
  return reply?.matches?.find((match) => isExact(match, namespace))?.name;
}
