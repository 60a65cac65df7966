// An engine's boots, newest first, each with its lifetime drawn on one shared time axis.

import { answered } from "./answer.js";
import { now } from "./clock.js";
import { h } from "./dom.js";
import { inlineList, moment } from "./components.js";
import { clockTime, duration, exitNote, shortID } from "./format.js";

export const bootTimeline = (view, engine) => answered(view.session.history(engine), ({ boots }) => bootList(view, boots));

function bootList(view, boots) {
  const lives = boots.map((boot) => ({ boot, from: Date.parse(boot.started_at), to: boot.ended_at ? Date.parse(boot.ended_at) : now() }));
  const first = Math.min(...lives.map(({ from }) => from));
  const share = (ms) => `${((100 * Math.max(ms, 0)) / Math.max(now() - first, 1)).toFixed(1)}%`;
  return h("ol.boots", lives.map(({ boot, from, to }) => {
    const outcome = boot.evicted_at ? "expired" : (boot.reason ?? "running");
    return h("li", { key: boot.boot_id, class: outcome },
      h("code", shortID(boot.boot_id)),
      h("span",
        h("b", outcome), ` ${boot.reason ? "after" : "for"} ${duration(to - from)}`, exitNote(boot),
        boot.evicted_at && [", and evicted at ", moment(boot.evicted_at)],
        h("div.quiet", `${clockTime(boot.started_at)} to `, boot.ended_at ? moment(boot.ended_at) : "now",
          boot.revision && `, with ${boot.revision}`, boot.hosts.length > 0 && [", on ", inlineList(view, boot.boot_id, boot.hosts, 1)])),
      h("span.life", { "--from": share(from - first), "--length": share(to - from) }));
  }));
}
