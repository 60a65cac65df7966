// The search box. Enter and ArrowDown mean the best match, which only the registry's answer can tell.

import { stacked } from "./place.js";
import { amend, overviewLink, route, subjectOf } from "./route.js";

const box = document.getElementById("search");
/** What a key has asked for, until the answer comes: "open" or "focus". */
let intent = "";

const firstRow = () => document.querySelector("#fleet tbody a");
const bestMatch = () =>
  document.querySelector("#fleet .exact tbody a") ?? document.querySelector("#fleet .elsewhere a.exact") ?? firstRow();

// Whatever the user does next overrides it.
for (const input of ["keydown", "pointerdown"]) addEventListener(input, () => (intent = ""), { capture: true });

/** Returns the box's commands by key. */
export function bindSearch(draw) {
  box.value = route().q;
  box.oninput = () => {
    intent = "";
    // The open engine would cover the result.
    if (stacked.matches && subjectOf(route())) location.hash = overviewLink(route());
    amend({ q: box.value, pool: "", host: "" });
    draw();
  };
  const ask = (what) => {
    intent = what;
    draw();
  };
  return {
    Enter: () => ask("open"),
    ArrowDown: () => {
      firstRow()?.focus();
      ask("focus");
    },
    Escape: () => {
      box.value = "";
      box.oninput();
      box.blur();
    },
  };
}

/** Follows each drawing. A match in another namespace gets the focus, and is never opened unasked. */
export function followSearch({ session, route: { q } }) {
  if (!intent || !session.matches(q).value) return;
  const best = bestMatch();
  if (intent === "open" && best?.closest("tbody")) location.hash = best.hash;
  else best?.focus();
  intent = "";
}
