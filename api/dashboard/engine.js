// The panel of one engine.

import * as actions from "./actions.js";
import { caveat } from "./answer.js";
import { bootTimeline } from "./boots.js";
import { actionButton } from "./confirm.js";
import { h } from "./dom.js";
import { endedForGood } from "./fleet.js";
import { findingList, findingsOf } from "./findings.js";
import { servesAs } from "./groups.js";
import { enginePicker } from "./pair.js";
import { inlineList, moment, notice, panelHead, quoted, section, stateBadge, unconfirmedNote, unknownEngine } from "./components.js";
import { pairLink } from "./route.js";
import { rankGrid } from "./ranks.js";
import { timeline } from "./timeline.js";
import { layout, modelName, sentence, stateReason } from "./format.js";

export function enginePanel(view) {
  const engine = view.engines.get(view.route.engine);
  if (!engine) return [panelHead(view, h("h2", view.route.engine)), unknownEngine(view, view.route.engine)];
  return [
    panelHead(view, h("h2", engine.name), stateBadge(engine)),
    h("div", notices(view, engine)),
    h("div.buttons", partnerPickers(view, engine), buttons(view, engine)),
    h("div", view.session.findings().failing && caveat(view.session.findings()),
      findingList(view, `findings ${engine.name}`, findingsOf(view, engine))),
    section("Ranks", rankGrid(view, engine)),
    section("Boots", bootTimeline(view, engine)),
    section("Spec", facts(view, engine)),
    section("Events", timeline(view, engine)),
  ];
}

function notices(view, engine) {
  const { cordon, drain, state } = engine;
  const unconfirmed = unconfirmedNote(view, engine);
  return [
    unconfirmed && notice("warn", sentence(unconfirmed), " This is its last known state."),
    state === "down" && notice(view.findings.troubles.has(engine.name) ? "bad" : "info",
      endedForGood(engine) ? `This boot is over: ${engine.reason}.` : "Its leases expired. The same boot may return."),
    (state === "incomplete" || state === "unready") && notice("warn",
      sentence(engine.missing.length > 4 && !engine.reason ? `${engine.missing.length} ranks are missing` : stateReason(engine, 4))),
    drain && notice("info", "Drained at ", moment(drain.at), drain.by && ` by ${drain.by}`, drain.sticky && ", across restarts",
      drain.reason ? [": ", quoted(drain.reason)] : "."),
    cordon && notice("info", `Its host ${cordon.host} was cordoned at `, moment(cordon.at), cordon.by && ` by ${cordon.by}`,
      cordon.reason && [" (", quoted(cordon.reason), ")"],
      ". Nothing there is routed to until it is uncordoned."),
    engine.work && notice("info", engine.work === "busy" ? "It still has work." : "It has no work left."),
    engine.provisional && notice("info", "Its spec is provisional: only what is known so far."),
  ];
}

function partnerPickers(view, engine) {
  return [
    servesAs(engine, "prefill") && enginePicker(view,
      { side: "decode", label: "Pair with a decode…", near: engine, linkTo: (name) => pairLink(view.route, engine.name, name) }),
    servesAs(engine, "decode") && enginePicker(view,
      { side: "prefill", label: "Pair with a prefill…", near: engine, linkTo: (name) => pairLink(view.route, name, engine.name) }),
  ];
}

function buttons(view, engine) {
  const { drain, cordon } = engine;
  const ended = endedForGood(engine);
  return [
    drain ? actionButton(view, actions.undrain(engine), "Drain") : !ended && actionButton(view, actions.drain(engine)),
    (drain ? !drain.sticky : ended) && actionButton(view, actions.stickyDrain(engine)),
    cordon && actionButton(view, actions.uncordon(engine.namespace, cordon)),
    !ended && actionButton(view, actions.eviction(engine)),
  ];
}

function eventSource({ dp, endpoint, replay_endpoint: replay, topic, block_size: blockSize }) {
  const details = [replay && `replay at ${replay}`, topic && `topic ${topic}`, blockSize && `block size ${blockSize}`].filter(Boolean);
  return `dp ${dp} at ${endpoint}${details.length > 0 ? ` (${details.join(", ")})` : ""}`;
}

function facts(view, engine) {
  const given = (object) => Object.entries(object ?? {})
    .filter(([, value]) => value !== undefined).map(([key, value]) => h("code.chip", `${key}=${value}`));
  const ids = [...new Set(engine.replicas.map((replica) => replica.engine_id).filter(Boolean))];
  const rows = {
    Role: engine.role ? `${engine.role}, by ${engine.connector}` : "not known yet",
    Model: [modelName(engine.model), " ", given({ ...engine.model, name: undefined, revision: undefined })],
    Layout: layout(engine.parallel) + (engine.parallel.dp_offset ? `, from DP rank ${engine.parallel.dp_offset}` : ""),
    KV: given(engine.kv),
    Features: engine.features?.join(", "),
    Endpoint: engine.endpoint,
    Bootstrap: engine.bootstrap && `${engine.bootstrap.host}, port ${engine.bootstrap.port}`,
    "KV events": engine.kv_events && inlineList(view, `events ${engine.name}`, engine.kv_events.map(eventSource), 4),
    Nodes: engine.nodes && inlineList(view, `nodes ${engine.name}`,
      engine.nodes.map((node) => node.name + (node.lost ? " (lost)" : "")), 8),
    "Engine ids": ids.length > 0 && inlineList(view, `ids ${engine.name}`, ids, 8),
    Labels: given(engine.labels),
    Boot: [h("code", engine.boot_id)],
    Version: engine.version && [h("code", engine.version)],
  };
  return h("dl", Object.entries(rows).map(([name, value]) => value?.length > 0 && [h("dt", name), h("dd", value)]));
}
