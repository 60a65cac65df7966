// The panel of a producer and a consumer: their links, or why they have none.

import { h } from "./dom.js";
import { findingList, findingsOf } from "./findings.js";
import { groupKey, servesAs } from "./groups.js";
import { linkDrawing } from "./links.js";
import { menuHandlers } from "./menu.js";
import { engineAnchor, notice, panelHead, placeholder, section, stateBadge, unknownEngine } from "./components.js";
import { pairLink } from "./route.js";
import { layout, modelName, stateReason } from "./format.js";

// The last column says whether two values are meant to be equal.
const FIELDS = [
  ["role", (e) => e.role, false],
  ["layout", (e) => layout(e.parallel), false],
  ["connector", (e) => e.connector, true],
  ["model", (e) => e.model.name, true],
  ["revision", (e) => e.model.revision, true],
  ["layers", (e) => e.model.layers, true],
  ["KV heads", (e) => e.model.kv_heads, true],
  ["MLA", (e) => e.model.mla, true],
  ["hybrid", (e) => e.model.hybrid, true],
  ["KV dtype", (e) => e.kv?.dtype, true],
  ["block size", (e) => e.kv?.block_size, true],
  ["KV layout", (e) => e.kv?.layout, true],
  ["KV hash", (e) => e.kv?.hash, true],
  ["KV fabric", (e) => e.kv?.fabric, true],
  ["KV dtype setting", (e) => e.kv?.dtype_setting, true],
  ["transfer backend", (e) => e.kv?.transfer_backend, true],
  ["engine version", (e) => e.kv?.engine_version, true],
  ["model path", (e) => e.kv?.model_path, true],
  ["model dtype", (e) => e.kv?.model_dtype, true],
  ["attention backend", (e) => e.kv?.attention_backend, true],
  ["draft", (e) => e.kv?.draft, true],
  ["features", (e) => e.features?.join(", "), true],
];

export function pairPanel(view) {
  const { route } = view;
  const producer = view.engines.get(route.producer);
  const consumer = view.engines.get(route.consumer);
  const head = [
    panelHead(view, h("h2", `${route.producer} → ${route.consumer}`)),
    h("div.buttons",
      enginePicker(view, { side: "prefill", label: "Another prefill…", near: consumer, linkTo: (name) => pairLink(route, name, route.consumer) }),
      enginePicker(view, { side: "decode", label: "Another decode…", near: producer, linkTo: (name) => pairLink(route, route.producer, name) })),
  ];
  if (!producer || !consumer) return [head, unknownEngine(view, producer ? route.consumer : route.producer)];
  const reply = view.session.plan(producer, consumer);
  return [head, h("div", reply.value ? planResult(view, reply.value, producer, consumer) : placeholder(reply)), section("Specs", comparison(view, producer, consumer))];
}

function planResult(view, plan, producer, consumer) {
  const unroutable = [...new Set([producer, consumer])].filter((engine) => engine.state !== "ready").map((engine) =>
    notice("warn", engineAnchor(view, engine), ` is ${engine.state}${stateReason(engine) ? ` (${stateReason(engine, 4)})` : ""}, so nothing is routed to it.`));
  const caveats = [
    plan.unchecked?.length > 0 && notice("info", h("b", "Unchecked"), `, because a side does not give them: ${plan.unchecked.join(", ")}.`),
    unroutable,
    findingList(view, "conflicts", findingsOf(view, producer, consumer).filter(({ code }) => code === "conflict")),
  ];
  if (plan.compatible) return [notice("good", h("b", "Their specs can pair.")), caveats, section("Links", linkDrawing(view, plan, producer, consumer))];
  const reasons = plan.reasons.map(({ code, detail }) => h("li.bad", h("code", code), h("div", detail)));
  return [notice("bad", h("b", "They cannot pair.")), caveats, section("Reasons", h("ul.findings", reasons))];
}

function comparison(view, ...engines) {
  const rows = FIELDS.map(([name, read, shared]) => {
    const [a, b] = engines.map(read);
    return (a ?? b) !== undefined && h("tr", { class: shared && a !== b && "differs" }, h("th", { scope: "row" }, name), [a, b].map((value) => h("td", String(value ?? "—"))));
  });
  return h("table.facts.specs",
    h("thead", h("tr", h("td"), engines.map((engine) => h("th", engineAnchor(view, engine))))),
    h("tbody", h("tr", h("th", { scope: "row" }, "state"), engines.map((engine) => h("td", stateBadge(engine)))), rows));
}

/** A menu of the engines that can take a side, with the group of near first. */
export function enginePicker(view, { side, label, near, linkTo }) {
  const own = near && groupKey(near);
  const options = view.groups.toSorted((a, b) => (b.key === own) - (a.key === own)).map((group) => {
    const engines = group.engines.filter((engine) => servesAs(engine, side) && engine !== near);
    return engines.length > 0 && h("optgroup", { key: group.key, label: modelName(group.model) }, engines.map(({ name }) => h("option", { key: name }, name)));
  });
  const handlers = menuHandlers(() => "", (name) => location.assign(linkTo(name)));
  return h("select", { key: side, "aria-label": label, ...handlers }, h("option", { value: "" }, label), options);
}
