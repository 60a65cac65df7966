// Wires the page together, and draws it from the URL and the session.

import { banner, connectionState } from "./banner.js";
import { cancelConfirmation, refreshConfirmation } from "./confirm.js";
import { h, render } from "./dom.js";
import { enginePanel } from "./engine.js";
import { indexFindings } from "./findings.js";
import { groupsOf } from "./groups.js";
import { bindKeys } from "./keys.js";
import { menuHandlers } from "./menu.js";
import { overview } from "./overview.js";
import { pairPanel } from "./pair.js";
import { engineLink, link, route } from "./route.js";
import { bestMatch } from "./search.js";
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
let namespaceChosen = false;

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
  view.findings = indexFindings(session.findings().value);
  refreshConfirmation(view);
  if (subject) render($("panel"), h("div", { key: subject }, subject === current.engine ? enginePanel(view) : pairPanel(view)));
  render($("fleet"), fleetTable(view));
  if (!subject) render($("panel"), h("div", overview(view)));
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
  const known = session.namespaces();
  const names = [...(known?.namespaces.map(({ name }) => name) ?? []), ...(known?.granted ?? [])];
  const options = [...new Set([...names, session.namespace])].sort();
  render($("namespace"), options.map((name) => h("option", { key: name, selected: name === session.namespace }, name)));
  if (known && !current.ns) chooseNamespace(current, names);
  if (session.error?.code === "unauthenticated" && !tokenOffered) {
    tokenOffered = true;
    askForToken();
  }
}

/** Leaves an empty or forbidden default namespace, but only as the page opens: later, it may be empty because etcd was wiped. */
function chooseNamespace(current, names) {
  const forbidden = session.error?.code === "forbidden";
  if (namespaceChosen || !(forbidden || session.fleet.synced)) return;
  namespaceChosen = true;
  if (names.length > 0 && !names.includes(session.namespace) && (forbidden || session.fleet.settled)) location.replace(link(current, { ns: names[0] }));
}

async function openBestMatch() {
  const text = $("search").value;
  const name = await bestMatch(session.namespace, text);
  if (text !== $("search").value) return;
  location.hash = name ? engineLink(route(), name) : (document.querySelector("#fleet tbody a")?.hash ?? location.hash);
}

// On a narrow screen the panel is above the fleet. The browser would restore a position before the panel has its height.
history.scrollRestoration = "manual";
const stacked = matchMedia("(width < 960px)");
let fleetPosition = 0;

function showSubject(subject) {
  $("panel").scrollTop = 0;
  if (subject) $("panel").focus({ preventScroll: true });
  if (stacked.matches) scrollTo(0, subject ? 0 : fleetPosition);
}

let shownSubject = subjectOf(route());
addEventListener("hashchange", () => {
  const current = route();
  $("search").value = current.q;
  cancelConfirmation();
  if (!shownSubject) fleetPosition = scrollY;
  draw();
  const subject = subjectOf(current);
  if (subject !== shownSubject) showSubject(subject);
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
Object.assign($("namespace"), menuHandlers(() => session.namespace, (ns) => location.assign(link({}, { ns }))));
$("token-button").onclick = askForToken;
onTokenChange(() => {
  namespaceChosen = false;
  startSession();
  draw();
});
bindThemeButton($("theme"));
bindKeys(openBestMatch);
startSession();
if (document.hidden) session.pause();
draw();
setInterval(() => {
  if (!document.hidden) redrawSoon();
}, 1000);
