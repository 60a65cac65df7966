// How a view shows a reply that has not come, or that is out of date. Neither may pass for "there is nothing".

import { h } from "./dom.js";
import { notice } from "./components.js";
import { duration, sentence } from "./format.js";

/** Says what is wrong with a reply, or returns false. */
export function caveat(reply) {
  const { value, error, late } = reply;
  if (error && !reply.failing) return notice("warn", sentence(error.message));
  if (!reply.failing) return !value && h("p.quiet", "Loading…");
  const cause = error && !late ? `: ${error.message}` : "";
  return notice("warn", sentence(`no answer yet${cause}`), value && ` This is from ${duration(reply.age)} ago.`);
}

/** Draws a reply's value, after any caveat. */
export const answered = (reply, draw) => [h("div", { key: "caveat" }, caveat(reply)), reply.value ? draw(reply.value) : []];
