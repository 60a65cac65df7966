// The top of the page: the namespace, and the state of the connection.

import { banner, connectionState } from "./banner.js";
import { h, render } from "./dom.js";
import { menuHandlers } from "./menu.js";
import { amend, link, namespaceOf, route, subjectOf } from "./route.js";
import { askForToken } from "./token.js";

const $ = (id) => document.getElementById(id);
let tokenOffered = false;

Object.assign($("namespace"), menuHandlers(() => namespaceOf(route()), (ns) => location.assign(link({}, { ns }))));

const namesIn = (known) => [...(known?.namespaces.map(({ name }) => name) ?? []), ...(known?.granted ?? [])];

export function drawHeader(session) {
  const now = connectionState(session);
  render($("connection"), h("span.state", { class: now.tone }, now.label));
  render($("banner"), banner(now));
  render($("version"), session.status()?.version);
  document.body.classList.toggle("bannered", Boolean(now.text));
  document.body.classList.toggle("outdated", !session.live);
  const options = [...new Set([...namesIn(session.namespaces().value), session.namespace])].sort();
  render($("namespace"), options.map((name) => h("option", { key: name, selected: name === session.namespace }, name)));
  if (session.error?.code === "unauthenticated" && !tokenOffered) {
    tokenOffered = true;
    askForToken();
  }
}

/**
 * Puts a namespace into a URL that has none: the default one, unless that is empty or forbidden.
 * A link to an engine always means the default one, as another may have an engine of that name.
 */
export function chooseNamespace(session) {
  const current = route();
  if (current.ns) return;
  if (subjectOf(current) || session.namespace !== namespaceOf(current)) return amend({ ns: namespaceOf(current) });
  const known = session.namespaces().value;
  const forbidden = session.error?.code === "forbidden";
  if (!known || !(forbidden || session.fleet.synced)) return;
  const names = namesIn(known);
  const leave = names.length > 0 && !names.includes(session.namespace) && (forbidden || session.fleet.settled);
  amend({ ns: leave ? names[0] : session.namespace });
}
