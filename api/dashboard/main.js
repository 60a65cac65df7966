// Wires the page together, and draws it from the URL and the session.

import { banner, connectionState } from "./banner.js";
import { cancelConfirmation, refreshConfirmation } from "./confirm.js";
import { h, render } from "./dom.js";
import { enginePanel } from "./engine.js";
import { findMismatches, findRestarts } from "./findings.js";
import { groupsOf } from "./groups.js";
import { bindKeys } from "./keys.js";
import { overview } from "./overview.js";
import { pairPanel } from "./pair.js";
import { link, route } from "./route.js";
import { Session } from "./session.js";
import { fleetTable } from "./table.js";
import { bindThemeButton } from "./theme.js";
import { askForToken, onTokenChange } from "./token.js";

// Events can come faster than anyone can read.
const REDRAW_MS = 100;

const $ = (id) => document.getElementById(id);
const unfolded = new Set();
let session;
let timer = null;
let tokenOffered = false;

const namespaceOf = (current) => current.ns || "default";
const subjectOf = ({ engine, producer, consumer }) => (producer && consumer ? `${producer} → ${consumer}` : engine);

function redrawSoon() {
  timer ??= setTimeout(draw, REDRAW_MS);
}

function startSession() {
  session?.pause();
  session = new Session(namespaceOf(route()), redrawSoon);
  session.resume();
  cancelConfirmation();
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const current = route();
  if (namespaceOf(current) !== session.namespace) startSession();
  const subject = subjectOf(current);
  // Only a few requests run at once, so the most important views are drawn, and make their requests, first.
  drawHeader(current);
  const engines = session.engines();
  const view = { route: current, session, engines, groups: groupsOf(engines.values()), unfolded, redraw: draw };
  if (subject) render($("panel"), h("div", { key: subject }, subject === current.engine ? enginePanel(view) : pairPanel(view)));
  view.mismatches = findMismatches(session, view.groups);
  view.restarts = findRestarts(session, [...engines.values()]);
  if (!subject) render($("panel"), h("div", overview(view)));
  render($("fleet"), fleetTable(view));
  refreshConfirmation(view);
  session.replies.sweep();
  document.body.classList.toggle("filtered", !subject && Boolean(current.q || current.state));
  document.title = [subject, session.namespace, "kvregistry"].filter(Boolean).join(" · ");
}

function drawHeader(current) {
  const now = connectionState(session);
  render($("connection"), h("span.state", { class: now.tone }, now.label));
  render($("banner"), banner(now));
  render($("version"), session.status()?.version);
  document.body.classList.toggle("bannered", Boolean(now.text));
  document.body.classList.toggle("outdated", !session.live);
  const names = session.namespaces();
  const options = [...new Set([...names, session.namespace])].sort();
  render($("namespace"), options.map((name) => h("option", { key: name, selected: name === session.namespace }, name)));
  if (!current.ns && names.length > 0 && !names.includes(session.namespace)) location.replace(link(current, { ns: names[0] }));
  if (session.error?.code === "unauthenticated" && !tokenOffered) {
    tokenOffered = true;
    askForToken();
  }
}

let shownSubject = subjectOf(route());
addEventListener("hashchange", () => {
  const current = route();
  $("search").value = current.q;
  cancelConfirmation();
  draw();
  const subject = subjectOf(current);
  if (subject !== shownSubject) $("panel").scrollTop = 0;
  if (subject !== shownSubject && subject) $("panel").focus();
  shownSubject = subject;
});

// A browser has six connections to a server, which six forgotten tabs would use up.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) session.pause();
  else session.resume();
  draw();
});

$("search").value = route().q;
$("search").oninput = ({ target }) => {
  history.replaceState(null, "", link(route(), { q: target.value }));
  draw();
};
$("namespace").onchange = ({ target }) => (location.hash = link({}, { ns: target.value }));
$("token-button").onclick = askForToken;
onTokenChange(() => {
  startSession();
  draw();
});
bindThemeButton($("theme"));
bindKeys();
startSession();
if (document.hidden) session.pause();
draw();
setInterval(() => {
  if (!document.hidden) redrawSoon();
}, 1000);
