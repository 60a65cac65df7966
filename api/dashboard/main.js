// Wires the page together, and draws it from the URL and the session.

import { cancelConfirmation, refreshConfirmation } from "./confirm.js";
import { h, render } from "./dom.js";
import { enginePanel } from "./engine.js";
import { indexFindings } from "./findings.js";
import { folds } from "./folds.js";
import { groupsOf } from "./groups.js";
import { chooseNamespace, drawHeader } from "./header.js";
import { bindKeys, keepingFocus } from "./keys.js";
import { overview } from "./overview.js";
import { pairPanel } from "./pair.js";
import { noteNavigation, restorePlace } from "./place.js";
import { namespaceOf, route, subjectOf } from "./route.js";
import { bindSearch, followSearch } from "./search.js";
import { Session } from "./session.js";
import { fleetTable } from "./table.js";
import { bindThemeButton } from "./theme.js";
import { askForToken, onTokenChange } from "./token.js";

// Events can come faster than anyone can read.
const REDRAW_MS = 100;

const $ = (id) => document.getElementById(id);
let session;
let timer = null;

function redrawSoon() {
  timer ??= setTimeout(draw, REDRAW_MS);
}

function startSession() {
  session?.pause();
  session = new Session(namespaceOf(route()), redrawSoon);
  if (!document.hidden) session.resume();
  cancelConfirmation();
}

function draw() {
  clearTimeout(timer);
  timer = null;
  if (noteNavigation()) {
    $("search").value = route().q;
    cancelConfirmation();
  }
  chooseNamespace(session);
  if (namespaceOf(route()) !== session.namespace) startSession();
  // Every link names its namespace, since another token may open another by default.
  const current = { ...route(), ns: session.namespace };
  const subject = subjectOf(current);
  // Only a few requests run at once, so the most important views are drawn, and make their requests, first.
  drawHeader(session);
  const engines = session.engines();
  const view = { route: current, session, engines, groups: groupsOf(engines.values()), unfolded: folds, redraw: draw };
  refreshConfirmation(view);
  view.findings = indexFindings(session.findings().value);
  if (subject) render($("panel"), h("div", { key: subject }, subject === current.engine ? enginePanel(view) : pairPanel(view)));
  keepingFocus(() => render($("fleet"), fleetTable(view)));
  if (!subject) render($("panel"), h("div", overview(view)));
  document.body.classList.toggle("has-subject", Boolean(subject));
  document.title = [subject, session.namespace, "kvregistry"].filter(Boolean).join(" · ");
  followSearch(view);
  session.replies.sweep();
  restorePlace(session.fleet.synced && session.replies.allAnswered());
}

addEventListener("hashchange", draw);

// A browser has six connections to a server, which six forgotten tabs would use up.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) session.pause();
  else session.resume();
  draw();
});

$("token-button").onclick = askForToken;
onTokenChange(() => {
  startSession();
  draw();
});
bindThemeButton($("theme"));
bindKeys(bindSearch(draw));
startSession();
draw();
setInterval(() => {
  if (!document.hidden) redrawSoon();
}, 1000);
