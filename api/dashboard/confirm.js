// Each write asks first, and names the boot and the drain that were on the screen when it was
// asked for. Should either change meanwhile, the registry refuses it.

import { Refusal, call, enginePath } from "./api.js";
import { h, render } from "./dom.js";
import { moment, notice } from "./components.js";
import { endedForGood } from "./fleet.js";
import { modelName, sentence, shortID } from "./format.js";

const setDrain = (method, engine, fields) =>
  call(method, `${enginePath(engine)}/drain`, { boot_id: engine.boot_id, replaces: engine.drain?.at ?? "none", ...fields });

async function evict(engine, { reason }) {
  await call("DELETE", `${enginePath(engine)}?${new URLSearchParams({ boot_id: engine.boot_id, reason: reason.value })}`);
  // Evicting a boot that has ended is no error, and does nothing.
  const history = await call("GET", `${enginePath(engine)}/history`).catch(() => null);
  const boot = history?.boots.find(({ boot_id }) => boot_id === engine.boot_id);
  if (boot && boot.reason !== "evicted") throw new Refusal("down", `the boot had already ended (${boot.reason})`);
}

const ACTIONS = {
  Drain: {
    effect: "Routers stop sending it new requests. Peers can still look it up, so transfers in flight finish.",
    send: (engine, { reason, sticky }) => setDrain("PUT", engine, { reason: reason.value, sticky: sticky.checked }),
  },
  "Hold out": {
    effect: "It stays drained across restarts, on any host, until somebody undrains it.",
    send: (engine, { reason }) => setDrain("PUT", engine, { reason: reason.value, sticky: true }),
  },
  Undrain: {
    effect: "Routers send it requests again, once it is otherwise ready.",
    send: (engine) => setDrain("DELETE", engine),
  },
  Evict: {
    effect: "This boot ends for good, and peers drop its addresses. Its processes keep running, but it cannot register again until it restarts.",
    send: evict,
  },
};

const dialog = document.getElementById("confirm");
let asked;

export function confirmAction(view, action, engine) {
  render(dialog); // Nothing that was typed for another engine stays.
  asked = { action, engine, redraw: view.redraw };
  drawConfirmation(view);
  dialog.showModal();
}

/** Updates an open dialog's warnings as the fleet changes. */
export function refreshConfirmation(view) {
  if (dialog.open) drawConfirmation(view);
}

/** A request that is on its way cannot be taken back, so the dialog then stays to say what became of it. */
export function cancelConfirmation() {
  if (!asked?.busy) return dialog.close();
  asked.tooLate = true;
  setTimeout(asked.redraw);
}

dialog.oncancel = (event) => {
  event.preventDefault();
  cancelConfirmation();
};

async function submit(question, fields) {
  if (question.busy || question.done) return;
  Object.assign(question, { busy: true, error: null });
  question.redraw();
  const error = await ACTIONS[question.action].send(question.engine, fields).then(() => null, (thrown) => thrown);
  Object.assign(question, { busy: false, done: !error, error });
  if (asked === question && !error && !question.tooLate) dialog.close();
  // A browser lets a second Esc close any dialog.
  else if (asked === question && !dialog.open) dialog.showModal();
  question.redraw();
}

function drawConfirmation(view) {
  const question = asked;
  const { action, engine, busy, done } = question;
  const onsubmit = (event) => {
    event.preventDefault();
    submit(question, event.target.elements);
  };
  render(dialog, h("form", { onsubmit },
    h("h2", { id: "confirm-title" }, `${action} ${engine.name}?`),
    h("p.quiet", "Boot ", h("code", shortID(engine.boot_id)), ", started at ", moment(engine.started_at), `, in namespace ${engine.namespace}`),
    h("p", ACTIONS[action].effect),
    action !== "Undrain" && h("label", "Reason", h("input", { name: "reason", value: action === "Hold out" && engine.drain?.reason, maxlength: 512, dir: "auto", autocomplete: "off" })),
    action === "Drain" && h("label.check", h("input", { name: "sticky", type: "checkbox" }), "Keep it drained across restarts"),
    h("div", { role: "alert" }, outcome(question) ?? warning(view, question)),
    h("div.buttons",
      h("button", { type: "button", autofocus: action === "Evict", onclick: cancelConfirmation }, done ? "Close" : "Cancel"),
      !done && h("button.primary", { class: action === "Evict" ? "danger" : "", "aria-disabled": busy && "true" }, action))));
}

function outcome({ busy, done, error, tooLate }) {
  if (error) return notice("bad", failure(error));
  if (done) return notice("warn", "It was done: the request had been sent before you cancelled.");
  return busy && tooLate ? notice("warn", "The request has been sent, and cannot be taken back. Waiting for the answer…") : null;
}

function failure(error) {
  if (error.code === "superseded") return "Nothing was changed: the engine has restarted since you asked. Look at its new boot first.";
  if (error.code === "down" || error.code === "version_changed") return `Nothing was changed: ${error.message}.`;
  if (error.code === "unavailable") return `${sentence(error.message)} It may or may not have been done; repeating it is safe.`;
  return sentence(error.message);
}

function warning(view, { action, engine }) {
  const current = view.engines.get(engine.name) ?? engine;
  if (current.boot_id !== engine.boot_id) return notice("warn", `It has just restarted as boot ${shortID(current.boot_id)}, which this will not touch.`);
  if (endedForGood(current) && !endedForGood(engine)) return notice("warn", `This boot has just ended: ${current.reason}.`);
  if (action !== "Evict" && current.drain?.at !== engine.drain?.at) return notice("warn", "Its drain has just been changed, and this will not touch that.");
  if (action === "Undrain") return current.cordon && notice("warn", `Its host ${current.cordon.host} is cordoned, so it stays out of routing.`);
  const gaps = view.session.gaps(engine);
  const sides = gaps.map(({ role, unpaired }) => (unpaired ? `${role} that pairs` : role)).join(" and ");
  return gaps.length > 0 && notice("warn", `It is the last ready ${sides} of ${modelName(engine.model)}, which will stop serving.`);
}
