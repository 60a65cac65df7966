// Each router, with what it holds and what its feed leaves out, as `kvregistry feeds` lists them.

import { forgetFeed } from "./actions.js";
import { actionButton } from "./confirm.js";
import { h } from "./dom.js";
import { engineAnchor, folded, inlineList, moment, quoted } from "./components.js";
import { TONES } from "./findings.js";
import { number } from "./format.js";

const SHOWN = 6;
const NAMES = 6;
const STATES = { live: "Feed live", unconfirmed: "Feed unconfirmed", lost: "Feed lost" };
const STATUS_TONES = { failed: "bad", stuck: "warn", refused: "warn", mismatched: "warn" };

/** The routers come in the order of their gravest findings, and then by name. */
export function routerList(view) {
  const feeds = view.session.feeds().value?.feeds ?? [];
  const { grave } = view.findings;
  const worst = new Map(grave.map(({ router }, place) => [router, place]).toReversed());
  const placeOf = ({ name }) => worst.get(name) ?? grave.length;
  const toneOf = (feed) => TONES[grave[placeOf(feed)]?.severity] ?? (feed.state === "live" ? "good" : "none");
  const [shown, more] = folded(view, "routers", feeds.toSorted((a, b) => placeOf(a) - placeOf(b)), SHOWN);
  const items = shown.map((feed) => item(view, feed, toneOf(feed)));
  return items.length > 0 ? [h("ul.findings.routers", { key: "routers", "aria-label": "Routers" }, items), more] : [];
}

function item(view, feed, tone) {
  const { id, name, state, lost_at, report } = feed;
  const { kind, selector = {}, error, no_watch, models = [], engines = [], omitted, problems = [] } = report;
  const { labels = {}, ...fields } = selector;
  const filter = [...Object.entries(fields), ...Object.entries(labels)].map((pair) => pair.join("=")).join(", ");
  const outdated = Boolean(error) || state === "lost";
  const alike = Map.groupBy(engines, ({ status, against, leg, reason }) => JSON.stringify([status, against, leg, reason]));
  return h("li", { key: id, class: tone },
    h("div.with-action",
      h("div",
        h("b", quoted(name)),
        h("div.quiet", `${kind} · ${STATES[state] ?? state}`, lost_at && [" at ", moment(lost_at)], filter && [" · ", quoted(filter)])),
      state === "lost" && actionButton(view, forgetFeed(feed))),
    no_watch && h("div", status("no watch", "warn"), "The feed hears of no restart or drain."),
    error && h("div", status("unreachable", "bad"), quoted(error)),
    h("div", { key: "holds", class: outdated && "quiet" },
      outdated && models.length > 0 && h("div", "When it was last seen:"),
      models.length === 0 && !outdated && "It has no worker.",
      models.map((model) => workers(view, id, model)),
      [...alike.values()].map((group) => fault(view, id, group)),
      omitted > 0 && h("div.quiet", `The report has no room for ${number(omitted)} more.`),
      problems.map((problem) => h("div.quiet", quoted(problem)))));
}

const status = (word, tone) => [h("span.status", { class: tone }, word), " "];

const engineList = (view, key, names) => inlineList(view, key, names, NAMES, (name) => engineAnchor(view, { name }));

function workers(view, id, { model, prefill, decode, both, adding, engines = [] }) {
  const counts = [
    `${number(prefill)} prefill`, `${number(decode)} decode`, both && `${number(both)} both`, adding && `adding ${number(adding)}`,
  ];
  const unnamed = prefill + decode + both - engines.length;
  return h("div", { key: `model ${model}` },
    quoted(model ?? "An unknown model"), `: ${counts.filter(Boolean).join(", ")}`,
    engines.length > 0 && h("div.quiet.meta",
      h("span", engineList(view, `${id} ${model}`, engines), unnamed > 0 && `, and ${number(unnamed)} not named`)));
}

/** Shows the engines that have one status for one reason. */
function fault(view, id, group) {
  const [{ name, status: word, against, leg, reason }] = group;
  const other = view.engines.has(against) ? engineAnchor(view, { name: against }) : quoted(against);
  const key = `${id} ${word} ${name}`;
  return h("div", { key },
    status(word, STATUS_TONES[word] ?? "info"), engineList(view, key, group.map((engine) => engine.name)),
    against && [word === "failed" ? " with " : " against ", other], leg && `, on the ${leg} leg`,
    reason && h("div.quiet", quoted(reason)));
}
