// Keeps how far the page and the panel were scrolled, for each entry of the history.
// The browser's own restoration comes before the content, and knows nothing of the panel.

import { NO_FILTER, namespaceOf, route, subjectOf } from "./route.js";
import { load, save } from "./storage.js";

const KEPT = 100;
const TOP = { page: 0, panel: 0 };
const panel = document.getElementById("panel");
const places = new Map(JSON.parse(load("sessionStorage", "places") || "[]"));

/** Whether the screen is too narrow for the panel beside the fleet. */
export const stacked = matchMedia("(width < 960px)");

history.scrollRestoration = "manual";
let shown = { entry: entryID(), route: route() };
let lastOverview = TOP;
/** The place to go to once the content is there, or undefined. */
let wanted = places.get(shown.entry);

function entryID() {
  if (!history.state) history.replaceState(Math.random(), "");
  return history.state;
}

function notePlace() {
  const place = wanted ?? { page: scrollY, panel: panel.scrollTop };
  places.set(shown.entry, place);
  if (!subjectOf(shown.route)) lastOverview = place;
  return place;
}

const filtersOf = (where) => Object.keys(NO_FILTER).map((key) => where[key]).join("\n");

/** Where a view begins that the history does not have yet. */
function firstPlace(from, to, place) {
  if (namespaceOf(from) !== namespaceOf(to)) return TOP;
  const next = subjectOf(from) === subjectOf(to) ? place : subjectOf(to) ? TOP : lastOverview;
  // Another filter shows its engines.
  if (filtersOf(from) !== filtersOf(to)) return { ...next, page: 0 };
  return stacked.matches ? next : { ...next, page: place.page };
}

/** Precedes each drawing, as one may come between a navigation and its event. It reports whether there was one. */
export function noteNavigation() {
  if (entryID() === shown.entry) return false;
  const [from, place] = [shown.route, notePlace()];
  shown = { entry: entryID(), route: route() };
  wanted = places.get(shown.entry) ?? firstPlace(from, shown.route, place);
  if (subjectOf(shown.route) && subjectOf(shown.route) !== subjectOf(from)) panel.focus({ preventScroll: true });
  return true;
}

/** Follows each drawing, until the content is complete. */
export function restorePlace(complete) {
  shown.route = route(); // It may have been amended.
  if (!wanted) return;
  scrollTo(0, wanted.page);
  panel.scrollTop = wanted.panel;
  if (complete || wanted.page + wanted.panel === 0) wanted = undefined;
}

for (const input of ["wheel", "touchstart", "pointerdown", "keydown"]) {
  addEventListener(input, () => (wanted = undefined), { capture: true, passive: true });
}

addEventListener("pagehide", () => {
  notePlace();
  save("sessionStorage", "places", JSON.stringify([...places].slice(-KEPT)));
});
