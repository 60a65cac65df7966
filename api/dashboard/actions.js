// The page's writes. One to an engine names the boot and the drain that were on the screen
// when it was asked for. Should either change meanwhile, the registry refuses it.

import { Refusal, call, enginePath, namespacePath } from "./api.js";
import { h } from "./dom.js";
import { moment, notice } from "./components.js";
import { endedForGood } from "./fleet.js";
import { modelName, shortID } from "./format.js";

const setDrain = (method, engine, fields) =>
  call(method, `${enginePath(engine)}/drain`, { boot_id: engine.boot_id, replaces: engine.drain?.at ?? "none", ...fields });

async function evict(engine, { reason }) {
  await call("DELETE", `${enginePath(engine)}?${new URLSearchParams({ boot_id: engine.boot_id, reason: reason.value })}`);
  // Evicting a boot that has ended is no error, and does nothing.
  const history = await call("GET", `${enginePath(engine)}/history`).catch(() => null);
  const boot = history?.boots.find(({ boot_id }) => boot_id === engine.boot_id);
  if (boot && boot.reason !== "evicted") throw new Refusal("down", `the boot had already ended (${boot.reason})`);
}

/** What has become of the boot since the question was asked. */
function bootChange(view, engine) {
  const current = view.engines.get(engine.name) ?? engine;
  if (current.boot_id !== engine.boot_id) return `It has just restarted as boot ${shortID(current.boot_id)}, which this will not touch.`;
  return endedForGood(current) && !endedForGood(engine) && `This boot has just ended: ${current.reason}.`;
}

const drainChange = (view, engine) =>
  (view.engines.get(engine.name) ?? engine).drain?.at !== engine.drain?.at &&
  "Its drain has just been changed, and this will not touch that.";

function lastOfItsSide(view, engine) {
  const reply = view.session.gaps(engine);
  const sides = (reply.value?.gaps ?? []).map(({ role, unpaired }) => (unpaired ? `${role} that pairs` : role)).join(" and ");
  if (sides) return `It is the last ready ${sides} of ${modelName(engine.model)}, which will stop serving.`;
  const unknown = !reply.value || reply.error || reply.late;
  return unknown && engine.state === "ready" && `No answer yet on whether ${modelName(engine.model)} can serve without it.`;
}

function stillCordoned(view, engine) {
  const { cordon } = view.engines.get(engine.name) ?? engine;
  return cordon && `Its host ${cordon.host} is cordoned, so it stays out of routing.`;
}

const reasonField = (value) =>
  h("label", "Reason", h("input", { name: "reason", value, maxlength: 512, dir: "auto", autocomplete: "off" }));

function onEngine(verb, engine, checks, rest) {
  return {
    verb,
    title: `${verb} ${engine.name}?`,
    about: ["Boot ", h("code", shortID(engine.boot_id)), ", started at ", moment(engine.started_at), `, in namespace ${engine.namespace}`],
    warning(view) {
      const text = [bootChange, ...checks].map((check) => check(view, engine)).find(Boolean);
      return text && notice("warn", text);
    },
    ...rest,
  };
}

// An action has a verb, a title, about and effect, and send. It may have fields, a warning, and be dangerous.

export const drain = (engine) => onEngine("Drain", engine, [drainChange, lastOfItsSide], {
  effect: "Routers stop sending it new requests. Peers can still look it up, so transfers in flight finish.",
  fields: [reasonField(), h("label.check", h("input", { name: "sticky", type: "checkbox" }), "Sticky: keep it drained across restarts")],
  send: ({ reason, sticky }) => setDrain("PUT", engine, { reason: reason.value, sticky: sticky.checked }),
});

export const stickyDrain = (engine) => onEngine("Sticky drain", engine, [drainChange], {
  title: `Give ${engine.name} a sticky drain?`,
  effect: "It stays drained across restarts, on any host, until somebody undrains it.",
  fields: reasonField(engine.drain?.reason),
  send: ({ reason }) => setDrain("PUT", engine, { reason: reason.value, sticky: true }),
});

export const undrain = (engine) => onEngine("Undrain", engine, [drainChange, stillCordoned], {
  effect: "Routers send it requests again, once it is otherwise ready.",
  send: () => setDrain("DELETE", engine),
});

export const eviction = (engine) => onEngine("Evict", engine, [lastOfItsSide], {
  effect: "This boot ends for good, and peers drop its addresses. " +
    "Its processes keep running, but it cannot register again until it restarts.",
  dangerous: true,
  fields: reasonField(),
  send: (fields) => evict(engine, fields),
});

export const uncordon = (namespace, { host, at }) => ({
  verb: "Uncordon",
  title: `Uncordon ${host}?`,
  about: ["Cordoned at ", moment(at), `, in namespace ${namespace}`],
  effect: "Routers send requests to every engine on this host again, once it is otherwise ready.",
  send: () => call("DELETE", `${namespacePath(namespace)}/cordons/${encodeURIComponent(host)}`),
});

export const forgetFeed = ({ namespace, id, name, lost_at }) => ({
  verb: "Forget",
  title: `Forget the feed of ${name}?`,
  about: ["Lost at ", moment(lost_at), `, in namespace ${namespace}`],
  effect: "Its finding ends. Do this if the router is gone too: one that still runs follows no restart or drain without a feed.",
  send: () => call("DELETE", `${namespacePath(namespace)}/feeds/${id}`),
});
