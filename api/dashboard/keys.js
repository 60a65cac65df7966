// The keyboard's commands, and the focus among the fleet's rows.

import { overviewLink, route } from "./route.js";

const search = document.getElementById("search");
const panel = document.getElementById("panel");
const ROWS = "#fleet tbody a";
const engineLinks = () => [...document.querySelectorAll(ROWS)];
const openLink = () => document.querySelector("#fleet tr.open a");

function move(step) {
  const links = engineLinks();
  const at = links.indexOf(panel.contains(document.activeElement) ? openLink() : document.activeElement);
  links[Math.min(Math.max(at + step, 0), links.length - 1)]?.focus();
}

/** Gives the focus back to an engine whose row the drawing moves. */
export function keepingFocus(draw) {
  const focused = document.activeElement;
  const name = focused.matches(ROWS) && focused.title;
  draw();
  if (name && document.activeElement !== focused) engineLinks().find(({ title }) => title === name)?.focus({ preventScroll: true });
}

function back() {
  const row = openLink();
  location.hash = overviewLink(route());
  row?.focus({ preventScroll: true });
}

function focusSearch() {
  search.focus();
  search.select();
}

function commandFor({ key, target }, searchCommands) {
  if (target === search) return searchCommands[key];
  if (target.matches("select")) return { Escape: back }[key];
  const arrows = target.matches("#fleet :is(tbody, .elsewhere) a") && { ArrowDown: () => move(1), ArrowUp: () => move(-1) };
  return { "/": focusSearch, j: () => move(1), k: () => move(-1), Escape: back, ...arrows }[key];
}

/** searchCommands are by key, for while the search has the focus. */
export function bindKeys(searchCommands) {
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
    const command = commandFor(event, searchCommands);
    if (!command) return;
    event.preventDefault();
    command();
  });
}
