// The pieces that several views show.

import { h } from "./dom.js";
import { engineLink, overviewLink } from "./route.js";
import { age, clockTime, number } from "./format.js";

export const stateBadge = (engine) => h("span.state", { class: engine.state }, engine.state);
export const moment = (time) => h("time", { datetime: time }, `${clockTime(time)}, ${age(time)} ago`);
/** Keeps a user's text in a right-to-left script from reordering its neighbours. */
export const quoted = (text) => h("bdi", text);
export const engineAnchor = (view, engine) => h("a", { href: engineLink(view.route, engine.name) }, engine.name);
export const notice = (tone, ...content) => h("p.notice", { class: tone }, content);
export const section = (title, ...content) => h("section", { key: title }, h("h3", title), content);

/** A button that opens and closes whatever has the key. */
export function foldButton(view, key, label) {
  const open = view.unfolded.has(key);
  const onclick = () => {
    view.unfolded[open ? "delete" : "add"](key);
    view.redraw();
  };
  return h("button.fold", { type: "button", "aria-expanded": String(open), onclick }, open ? "Show fewer" : label);
}

/** Returns the first items, or all once they are unfolded, and the button for the rest. */
export function folded(view, key, items, most) {
  if (items.length <= most) return [items, false];
  return [view.unfolded.has(key) ? items : items.slice(0, most), foldButton(view, key, `and ${number(items.length - most)} more`)];
}

/** A list within a line of text. */
export function inlineList(view, key, items, most, show = String) {
  const [shown, more] = folded(view, key, items, most);
  return [shown.map((item, i) => [i > 0 && ", ", show(item)]), more && [" ", more]];
}

export function panelHead(view, ...content) {
  return h("div.head", content, h("a.close", { href: overviewLink(view.route), "aria-label": "Close" }, "×"));
}

export function unknownEngine(view, name) {
  if (view.session.error?.code === "forbidden") return notice("bad", `This token has no access to namespace ${view.session.namespace}.`);
  if (!view.session.fleet.synced || !view.session.downEngines().value) return h("p.quiet", "No answer yet from the registry…");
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
