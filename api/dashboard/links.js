// A plan as a drawing: producer workers on the left, consumer workers on the right.

import { h } from "./dom.js";
import { foldButton } from "./components.js";
import { count, number, rankKey, rankName } from "./format.js";

const MAX_LINKS = 128;
const WIDTH = 440;
const BOX = { width: 132, height: 22 };
const PITCH = 28;
const TOP = 22;

const layersOf = ({ layers }) => (layers[1] > 0 ? `layers ${layers[0]} to ${layers[1] - 1}` : "all layers");

export function linkDrawing(view, plan, producer, consumer) {
  const links = plan.links.slice(0, MAX_LINKS);
  const left = column(producer, links.map((link) => link.producer));
  const right = column(consumer, links.map((link) => link.consumer));
  const height = PITCH * Math.max(left.size, right.size);
  const y = (side, rank) => TOP + ((side.get(rankKey(rank)).row + 0.5) * height) / side.size;

  const describe = (link) =>
    `${left.get(rankKey(link.producer)).name} → ${right.get(rankKey(link.consumer)).name}: ${link.action}, ${layersOf(link)}`;
  const curves = links.map((link) => {
    const [from, to] = [y(left, link.producer), y(right, link.consumer)];
    return h("path", { class: link.action, d: `M${BOX.width} ${from}C${WIDTH / 2} ${from} ${WIDTH / 2} ${to} ${WIDTH - BOX.width} ${to}` },
      h("title", describe(link)));
  });
  const boxes = (side, x, heading) => [
    h("text.heading", { x: x + BOX.width / 2, y: 8 }, heading),
    [...side.values()].map(({ rank, name, missing }) =>
      h("g", { class: missing && "missing" },
        h("title", missing ? `${name} is missing` : name),
        h("rect", { x, y: y(side, rank) - BOX.height / 2, rx: 4, ...BOX }),
        h("text", { x: x + BOX.width / 2, y: y(side, rank) }, name))),
  ];
  const transfers = plan.links.filter((link) => link.action === "transfer").length;
  const notices = plan.links.length - transfers;
  return [
    h("svg.links", { viewBox: `-1 0 ${WIDTH + 2} ${TOP + height}`, role: "img", "aria-label": count(plan.links.length, "link") },
      curves, boxes(left, 0, "producer"), boxes(right, WIDTH - BOX.width, "consumer")),
    h("p.legend", h("span", h("i.line"), count(transfers, "transfer")),
      notices > 0 && h("span", h("i.line.notify"), `${count(notices, "notification")}, without data`)),
    h("p.quiet",
      Math.max(producer.parallel.dp, consumer.parallel.dp) > 1 && "Any DP rank of one side links to any of the other in this way. ",
      plan.links.some((link) => link.per_request) && "The connector picks one of the replicas for each request. ",
      links.length < plan.links.length &&
        `The drawing has the first ${MAX_LINKS} of ${plan.truncated ? "over " : ""}${number(plan.links.length)} links.`),
    foldButton(view, "links", "List the links"),
    view.unfolded.has("links") && h("ul.lines", links.map((link) => h("li", describe(link)))),
  ];
}

/** The distinct ranks of one side, in order. One is missing if any DP rank lacks it. */
function column(engine, ranks) {
  const missing = new Set(engine.missing.map((rank) => rankKey({ ...rank, dp: 0 })));
  const sorted = ranks.toSorted((a, b) => a.pp - b.pp || a.tp - b.tp || a.pcp - b.pcp);
  const distinct = new Map(sorted.map((rank) => [rankKey(rank), rank]));
  return new Map([...distinct].map(([key, rank], row) =>
    [key, { rank, row, name: rankName(engine.parallel, rank, ["pp", "tp", "pcp"]), missing: missing.has(key) }]));
}
