// The pieces that several views show.

import { h } from "./dom.js";
import { engineLink, overviewLink } from "./route.js";
import { age, sentence, utc } from "./format.js";

export const stateBadge = (engine) => h("span.state", { class: engine.state }, engine.state);
export const ago = (time) => h("time", { datetime: time, title: utc(time) }, `${age(time)} ago`);
export const engineAnchor = (view, engine) => h("a", { href: engineLink(view.route, engine.name) }, engine.name);
export const notice = (tone, ...content) => h("p.notice", { class: tone }, content);
export const section = (title, ...content) => h("section", { key: title }, h("h3", title), content);

export function panelHead(view, ...content) {
  return h("div.head", content, h("a.close", { href: overviewLink(view.route), "aria-label": "Close" }, "×"));
}

/** Stands in for a reply that has not come. */
export const placeholder = ({ error }) => (error ? notice("warn", sentence(error.message)) : h("p.quiet", "Loading…"));

export function unknownEngine(view, name) {
  if (!view.session.fleet.synced) return h("p.quiet", "Waiting for the registry…");
  const caveat = view.session.fleet.settled ? "" : " The registry is unsettled, so it may yet appear.";
  return notice("warn", `Namespace ${view.session.namespace} has no engine ${name}.${caveat}`);
}

/** Says what an unsettled registry reports instead of what is shown. */
export function unconfirmedNote(view, engine) {
  const reported = view.session.fleet.deferred.get(engine.name);
  if (reported === undefined || reported?.boot_id === engine.boot_id && reported.state === engine.state) return "";
  if (reported === null) return "unconfirmed: the registry has lost it";
  return `unconfirmed: the registry ${reported.boot_id === engine.boot_id ? `says ${reported.state}` : "has an older boot"}`;
}
