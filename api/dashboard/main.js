// Wires the page together, and draws it from the URL and the session.

import { banner, condition } from "./banner.js";
import { cancelConfirmation, refreshConfirmation } from "./confirm.js";
import { h, render } from "./dom.js";
import { enginePanel } from "./engine.js";
import { findMismatches, findRestarts } from "./findings.js";
import { groupsOf } from "./groups.js";
import { bindKeys } from "./keys.js";
import { overview } from "./overview.js";
import { pairPanel } from "./pair.js";
import { link, place } from "./place.js";
import { Session } from "./session.js";
import { fleetTable } from "./table.js";
import { offerThemes } from "./theme.js";
import { askForToken, onTokenChange } from "./token.js";

// Events can come faster than anyone can read.
const REDRAW_MS = 100;

const $ = (id) => document.getElementById(id);
const unfolded = new Set();
let session;
let timer = null;
let tokenOffered = false;

const namespaceOf = (here) => here.ns || "default";
const subjectOf = ({ engine, producer, consumer }) => (producer && consumer ? `${producer} → ${consumer}` : engine);

function redrawSoon() {
  timer ??= setTimeout(draw, REDRAW_MS);
}

function startSession() {
  session?.pause();
  session = new Session(namespaceOf(place()), redrawSoon);
  session.resume();
  cancelConfirmation();
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const here = place();
  if (namespaceOf(here) !== session.namespace) startSession();
  const subject = subjectOf(here);
  // Only a few requests run at once, so what matters most asks first.
  drawHeader(here);
  const engines = session.engines();
  const view = { place: here, session, engines, groups: groupsOf(engines.values()), unfolded, redraw: draw };
  if (subject) render($("panel"), h("div", { key: subject }, subject === here.engine ? enginePanel(view) : pairPanel(view)));
  view.mismatches = findMismatches(session, view.groups);
  view.restarts = findRestarts(session, [...engines.values()]);
  if (!subject) render($("panel"), h("div", overview(view)));
  render($("fleet"), fleetTable(view));
  refreshConfirmation(view);
  session.replies.sweep();
  document.body.classList.toggle("filtered", !subject && Boolean(here.q || here.state));
  document.title = [subject, session.namespace, "kvregistry"].filter(Boolean).join(" · ");
}

function drawHeader(here) {
  const now = condition(session);
  render($("connection"), h("span.state", { class: now.tone }, now.label));
  render($("banner"), banner(now));
  render($("version"), session.status()?.version);
  document.body.classList.toggle("bannered", Boolean(now.text));
  document.body.classList.toggle("outdated", !session.live);
  const names = session.namespaces();
  const options = [...new Set([...names, session.namespace])].sort();
  render($("namespace"), options.map((name) => h("option", { key: name, selected: name === session.namespace }, name)));
  if (!here.ns && names.length > 0 && !names.includes(session.namespace)) location.replace(link(here, { ns: names[0] }));
  if (session.error?.code === "unauthenticated" && !tokenOffered) {
    tokenOffered = true;
    askForToken();
  }
}

let shownSubject = subjectOf(place());
addEventListener("hashchange", () => {
  const here = place();
  $("search").value = here.q;
  cancelConfirmation();
  draw();
  const subject = subjectOf(here);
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

$("search").value = place().q;
$("search").oninput = ({ target }) => {
  history.replaceState(null, "", link(place(), { q: target.value }));
  draw();
};
$("namespace").onchange = ({ target }) => (location.hash = link({}, { ns: target.value }));
$("token-button").onclick = askForToken;
onTokenChange(() => {
  startSession();
  draw();
});
offerThemes($("theme"));
bindKeys();
startSession();
if (document.hidden) session.pause();
draw();
setInterval(() => document.hidden || redrawSoon(), 1000);
