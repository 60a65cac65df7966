// An engine's boots, newest first, each with its lifetime drawn on one shared time axis.

import { h } from "./dom.js";
import { ago, placeholder } from "./components.js";
import { duration, shortID, shortList } from "./format.js";

const exitNote = ({ exit_code, signal }) => [exit_code !== undefined && `, exit code ${exit_code}`, signal && `, ${signal}`];

export function bootTimeline(view, engine) {
  const reply = view.session.history(engine);
  if (!reply.value) return placeholder(reply);
  const now = Date.now();
  const lives = reply.value.boots.map((boot) => ({ boot, from: Date.parse(boot.started_at), to: boot.ended_at ? Date.parse(boot.ended_at) : now }));
  const first = Math.min(...lives.map(({ from }) => from));
  const share = (ms) => `${((100 * Math.max(ms, 0)) / Math.max(now - first, 1)).toFixed(1)}%`;
  return h("ol.boots", lives.map(({ boot, from, to }) =>
    h("li", { key: boot.boot_id, class: boot.reason ?? "running" },
      h("code", { title: boot.boot_id + (boot.revision ? `, model revision ${boot.revision}` : "") }, shortID(boot.boot_id)),
      h("span", h("b", boot.reason ?? "running"), ` ${boot.reason ? "after" : "for"} ${duration(to - from)}`, exitNote(boot), boot.hosts.length > 0 && h("span.quiet", ` on ${shortList(boot.hosts, 1)}`)),
      h("span.quiet", ago(boot.ended_at ?? boot.started_at)),
      h("span.life", { "--from": share(from - first), "--length": share(to - from) }))));
}
