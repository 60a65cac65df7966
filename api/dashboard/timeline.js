// What has happened, the latest first, as `kvregistry events` lists it.

import { answered } from "./answer.js";
import { command } from "./command.js";
import { h } from "./dom.js";
import { engineAnchor, foldButton, inlineList, quoted } from "./components.js";
import { clockTime, duration, exitNote, number } from "./format.js";

const FEW = 12;
const MANY = 1000;
const TONES = {
  started: "good", completed: "good", returned: "good", ready: "good", released: "good",
  unready: "warn", superseded: "warn", held: "warn",
  evicted: "bad", crashed: "bad", expired: "bad", outage: "bad", feed_lost: "bad",
};
const WORDS = {
  completed: "got all its ranks", ready: "turned ready", unready: "turned unready",
  superseded: "was replaced while it still held a lease", evicted: "was evicted",
  drained: "was drained", undrained: "was undrained", cordoned: "was cordoned", uncordoned: "was uncordoned",
  held: "holds back", released: "no longer holds back", switched: "switched pools", feed_lost: "was lost",
};

/** The namespace's events, or one engine's. */
export function timeline(view, engine) {
  const key = `events ${engine?.name}`;
  const open = view.unfolded.has(key);
  const listAll = `kvregistry events -n ${view.session.namespace}${engine ? ` --engine ${engine.name}` : ""}`;
  return answered(view.session.events(engine, open ? MANY : FEW), ({ events, gaps = [], more }) => [
    events.length > 0 ? h("ol.timeline", events.map((event) => entry(view, event))) : h("p.quiet", "None is stored."),
    gaps.filter(({ until }) => !more || Date.parse(until) >= Date.parse(events.at(-1).at)).map(gapNote),
    open && more && h("p.quiet", `These are the last ${number(MANY)}. `, command(listAll), " lists all."),
    (open || more) && h("div", { key: "fold" }, foldButton(view, key, "Show earlier events")),
  ]);
}

const gapNote = ({ engine, since, until }) =>
  h("p.notice.gap", `Events${engine ? ` of ${engine}` : ""} from ${clockTime(since)} to ${clockTime(until)} were dropped for room.`);

function subjectOf(view, { kind, engine, hosts, router }) {
  if (router) return ["The feed of ", quoted(router)];
  if (kind === "outage") return "The registry";
  return engine ? engineAnchor(view, { name: engine }) : `Host ${hosts?.[0]}`;
}

function entry(view, event) {
  const { at, until, kind, engine, engines = [], router, hosts = [], reason, by, sticky, restart, revision } = event;
  const what = kind === "ended" ? reason : kind;
  const key = `${at} ${kind} ${engine ?? router ?? hosts[0]}`;
  const words = until ? `was out for ${duration(Date.parse(until) - Date.parse(at))}` : restart ? "restarted" : (WORDS[what] ?? what);
  return h("li", { key, class: TONES[what] ?? "info" },
    h("time.quiet", { datetime: at }, clockTime(at)),
    h("div",
      subjectOf(view, event), ` ${words}`, exitNote(event), by && ` by ${by}`, sticky && ", across restarts",
      kind !== "switched" && engines.length > 0 && [" ", inlineList(view, key, engines, 3, (name) => engineAnchor(view, { name }))],
      kind !== "ended" && reason && [": ", quoted(reason)],
      h("span.quiet", revision && ` with ${revision}`, engine && hosts.length > 0 && [" on ", inlineList(view, key, hosts, 1)])));
}
