// What has happened, the latest first, as `kvregistry events` lists it.

import { h } from "./dom.js";
import { engineAnchor, foldButton, inlineList, placeholder, quoted } from "./components.js";
import { clockTime, exitNote, number } from "./format.js";

const FEW = 12;
const MANY = 1000;
const TONES = { started: "good", completed: "good", returned: "good", evicted: "bad", crashed: "bad", expired: "bad", superseded: "warn" };
const WORDS = { completed: "got all its ranks", superseded: "was replaced while it still held a lease", evicted: "was evicted", drained: "was drained", undrained: "was undrained", cordoned: "was cordoned", uncordoned: "was uncordoned" };

/** The namespace's events, or one engine's. */
export function timeline(view, engine) {
  const key = `events ${engine?.name}`;
  const open = view.unfolded.has(key);
  const reply = view.session.events(engine, open ? MANY : FEW);
  if (!reply.value) return placeholder(reply);
  const { events, more } = reply.value;
  if (events.length === 0) return h("p.quiet", "None is stored.");
  return [
    h("ol.timeline", events.map((event) => entry(view, event))),
    open && more && h("p.quiet", `These are the last ${number(MANY)}. `, h("code", "kvregistry events"), " lists all."),
    (open || more) && foldButton(view, key, "Show earlier events"),
  ];
}

function entry(view, event) {
  const { at, kind, engine, hosts = [], reason, by, sticky, restart, revision } = event;
  const what = kind === "ended" ? reason : kind;
  const key = `${at} ${kind} ${engine ?? hosts[0]}`;
  return h("li", { key, class: TONES[what] ?? "info" },
    h("time.quiet", { datetime: at }, clockTime(at)),
    h("div",
      engine ? engineAnchor(view, { name: engine }) : `Host ${hosts[0]}`,
      ` ${restart ? "restarted" : (WORDS[what] ?? what)}`, exitNote(event), by && ` by ${by}`, sticky && ", across restarts",
      kind !== "ended" && reason && [": ", quoted(reason)],
      h("span.quiet", revision && ` with ${revision}`, engine && hosts.length > 0 && [" on ", inlineList(view, key, hosts, 1)])));
}
