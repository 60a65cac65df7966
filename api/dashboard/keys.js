import { overviewLink, route } from "./route.js";

const search = document.getElementById("search");
const panel = document.getElementById("panel");
const engineLinks = () => [...document.querySelectorAll("#fleet tbody a")];
const openLink = () => document.querySelector("#fleet tr.open a");

function move(step) {
  const links = engineLinks();
  const at = links.indexOf(panel.contains(document.activeElement) ? openLink() : document.activeElement);
  links[Math.min(Math.max(at + step, 0), links.length - 1)]?.focus();
}

function back() {
  const row = openLink();
  location.hash = overviewLink(route());
  row?.focus();
}

function focusSearch() {
  search.focus();
  search.select();
}

function leaveSearch() {
  search.value = "";
  search.dispatchEvent(new Event("input"));
  search.blur();
}

function commandFor({ key, target }, openBestMatch) {
  if (target === search) return { ArrowDown: () => move(1), Enter: openBestMatch, Escape: leaveSearch }[key];
  if (target.matches("select")) return { Escape: back }[key];
  const arrows = target.matches("#fleet tbody a") && { ArrowDown: () => move(1), ArrowUp: () => move(-1) };
  return { "/": focusSearch, j: () => move(1), k: () => move(-1), Escape: back, ...arrows }[key];
}

export function bindKeys(openBestMatch) {
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
    const command = commandFor(event, openBestMatch);
    if (!command) return;
    event.preventDefault();
    command();
  });
}
