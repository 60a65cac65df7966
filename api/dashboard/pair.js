// The panel of a producer and a consumer: their links, or why they have none.

import { answered } from "./answer.js";
import { h } from "./dom.js";
import { findingList, findingsOf } from "./findings.js";
import { groupKey, servesAs } from "./groups.js";
import { linkDrawing } from "./links.js";
import { menuHandlers } from "./menu.js";
import { engineAnchor, notice, panelHead, section, stateBadge, unknownEngine } from "./components.js";
import { pairLink } from "./route.js";
import { layout, modelName, stateReason } from "./format.js";

const VERDICTS = {
  pairs: ["good", "Their specs can pair."],
  doubtful: ["warn", "They may pair.", " A doubt refuses no request."],
  fails: ["bad", "They cannot pair."],
};

export function pairPanel(view) {
  const { route } = view;
  const producer = view.engines.get(route.producer);
  const consumer = view.engines.get(route.consumer);
  const head = [
    panelHead(view, h("h2", `${route.producer} → ${route.consumer}`)),
    h("div.buttons",
      enginePicker(view, { side: "prefill", label: "Another prefill…", near: consumer,
        linkTo: (name) => pairLink(route, name, route.consumer) }),
      enginePicker(view, { side: "decode", label: "Another decode…", near: producer,
        linkTo: (name) => pairLink(route, route.producer, name) })),
  ];
  if (!producer || !consumer) return [head, unknownEngine(view, producer ? route.consumer : route.producer)];
  const reply = view.session.plan(producer, consumer);
  return [
    head,
    h("div", answered(reply, (plan) => planResult(view, plan, producer, consumer))),
    section("Specs", comparison(view, reply.value?.fields ?? [], producer, consumer)),
  ];
}

function planResult(view, plan, producer, consumer) {
  const unroutable = [...new Set([producer, consumer])].filter((engine) => engine.state !== "ready").map((engine) =>
    notice("warn", engineAnchor(view, engine),
      ` is ${engine.state}${stateReason(engine) ? ` (${stateReason(engine, 4)})` : ""}, so nothing is routed to it.`));
  const caveats = [
    plan.unchecked?.length > 0 && notice("info", h("b", "Unchecked"), `, because a side does not give them: ${plan.unchecked.join(", ")}.`),
    unroutable,
    findingList(view, "conflicts", findingsOf(view, producer, consumer).filter(({ code }) => code === "conflict")),
  ];
  const [tone, title, note] = VERDICTS[plan.verdict];
  const list = (heading, tone, found) => found.length > 0 &&
    section(heading, h("ul.findings", found.map(({ code, detail }) => h("li", { class: tone }, h("code", code), h("div", detail)))));
  return [
    notice(tone, h("b", title), note),
    caveats,
    plan.verdict === "fails" && list("Reasons", "bad", plan.reasons),
    list("Doubts", "warn", plan.doubts),
    plan.compatible && section("Links", linkDrawing(view, plan, producer, consumer)),
  ];
}

function comparison(view, fields, ...engines) {
  const row = (name, values, differs) => h("tr", { class: differs && "differs" }, h("th", { scope: "row" }, name),
    values.map((value) => h("td", value || "—")));
  // The layout has the parallel sizes, in which the two sides may well differ.
  const rows = [
    row("layout", engines.map((engine) => layout(engine.parallel))),
    fields.filter(({ field }) => !/^parallel\.\w*p$/.test(field))
      .map(({ field, producer, consumer }) => row(field, [producer, consumer], field !== "role" && producer !== consumer)),
  ];
  return h("table.facts.specs",
    h("thead", h("tr", h("td"), engines.map((engine) => h("th", engineAnchor(view, engine))))),
    h("tbody", h("tr", h("th", { scope: "row" }, "state"), engines.map((engine) => h("td", stateBadge(engine)))), rows));
}

const option = ({ name, state }) => h("option", { key: name, value: name }, state === "ready" ? name : `${name} (${state})`);

/** A menu of the engines that can take a side, with the group of near first. */
export function enginePicker(view, { side, label, near, linkTo }) {
  const own = near && groupKey(near);
  const options = view.groups.toSorted((a, b) => (b.key === own) - (a.key === own)).map((group) => {
    const engines = group.engines.filter((engine) => servesAs(engine, side) && engine !== near);
    return engines.length > 0 && h("optgroup", { key: group.key, label: modelName(group.model) }, engines.map(option));
  });
  const handlers = menuHandlers(() => "", (name) => location.assign(linkTo(name)));
  return h("select", { key: side, "aria-label": label, ...handlers }, h("option", { value: "" }, label), options);
}
