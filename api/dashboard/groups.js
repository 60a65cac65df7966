// The fleet is listed by model, revision and weights. The registry's pools say which engines serve together.

import { endedForGood } from "./fleet.js";
import { byText } from "./format.js";

export const SIDES = ["prefill", "decode"];
const ROLE_ORDER = ["prefill", "both", "decode"];

export const servesAs = (engine, side) => engine.role === side || engine.role === "both";
export const groupKey = (engine) => JSON.stringify([engine.model.name, engine.model.revision ?? "", engine.model.weights ?? ""]);

/** Whether somebody meant the engine to be down. */
export const wasShutDown = (engine) => endedForGood(engine) && engine.reason !== "crashed";

/** Returns the groups by model, with those that have no live engine last. */
export function groupsOf(engines) {
  const groups = [...Map.groupBy(engines, groupKey)].map(([key, members]) => {
    members.sort((a, b) => ROLE_ORDER.indexOf(a.role) - ROLE_ORDER.indexOf(b.role) || byText(a.name, b.name));
    return { key, model: members[0].model, engines: members, gone: members.every((e) => e.state === "down") };
  });
  return groups.sort((a, b) => a.gone - b.gone || byText(a.key, b.key));
}
