// Each write asks first, and names the boot that was on the screen when it was
// asked for. Should the engine restart meanwhile, the registry refuses it.

import { call, enginePath } from "./api.js";
import { h, render } from "./dom.js";
import { SIDES, groupKey } from "./groups.js";
import { ago, notice } from "./components.js";
import { modelName, sentence, shortID } from "./format.js";

const ACTIONS = {
  Drain: {
    effect: "Routers stop sending it new requests. Peers can still look it up, so transfers in flight finish.",
    send: (engine, { reason, sticky }) => call("PUT", `${enginePath(engine)}/drain`, { boot_id: engine.boot_id, reason: reason.value, sticky: sticky.checked }),
  },
  Undrain: {
    effect: "Routers send it requests again, once it is otherwise ready.",
    send: (engine) => call("DELETE", `${enginePath(engine)}/drain`, { boot_id: engine.boot_id }),
  },
  Evict: {
    effect: "This boot ends for good, and peers drop its addresses. Its processes keep running, but it cannot register again until it restarts.",
    send: (engine) => call("DELETE", `${enginePath(engine)}?boot_id=${engine.boot_id}`),
  },
};

const dialog = document.getElementById("confirm");
let asked;

export function confirmAction(view, action, engine) {
  render(dialog); // Nothing that was typed for another engine stays.
  asked = { action, engine };
  drawConfirmation(view);
  dialog.showModal();
}

/** Updates an open dialog's warnings as the fleet changes. */
export function refreshConfirmation(view) {
  if (dialog.open) drawConfirmation(view);
}

export const cancelConfirmation = () => dialog.close();

function drawConfirmation(view) {
  const question = asked;
  const { action, engine, busy, error } = question;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (question.busy) return;
    Object.assign(question, { busy: true, error: null });
    view.redraw();
    try {
      await ACTIONS[action].send(engine, event.target.elements);
      if (asked === question) dialog.close();
    } catch (thrown) {
      Object.assign(question, { busy: false, error: thrown });
    }
    view.redraw();
  };
  render(dialog, h("form", { onsubmit },
    h("h2", { id: "confirm-title" }, `${action} ${engine.name}?`),
    h("p.quiet", "Boot ", h("code", shortID(engine.boot_id)), ", started ", ago(engine.started_at), `, in namespace ${engine.namespace}`),
    h("p", ACTIONS[action].effect),
    action === "Drain" && [
      h("label", "Reason", h("input", { name: "reason", maxlength: 512, autocomplete: "off" })),
      h("label.check", h("input", { name: "sticky", type: "checkbox" }), "Keep it drained across restarts"),
    ],
    h("div", { role: "alert" }, error ? notice("bad", failure(error)) : warning(view, question)),
    h("div.buttons",
      h("button", { type: "button", onclick: cancelConfirmation }, "Cancel"),
      h("button.primary", { class: action === "Evict" ? "danger" : "", "aria-disabled": busy && "true" }, action))));
}

function warning(view, { action, engine }) {
  const current = view.engines.get(engine.name);
  if (current && current.boot_id !== engine.boot_id) return notice("warn", `It has just restarted as boot ${shortID(current.boot_id)}, which this will not touch.`);
  if (action === "Undrain" && current?.cordon) return notice("warn", `Its host ${current.cordon.host} is cordoned, so it stays out of routing.`);
  const group = view.groups.find(({ key }) => key === groupKey(engine));
  const lastOf = SIDES.filter((side) => group?.ready[side].length === 1 && group.ready[side][0] === current);
  return action !== "Undrain" && lastOf.length > 0 && notice("warn", `It is the last ready ${lastOf.join(" and ")} of ${modelName(engine.model)}, which will stop serving.`);
}

function failure(error) {
  if (error.code === "superseded") return "Nothing was changed: the engine has restarted since you asked. Look at its new boot first.";
  if (error.code === "unavailable") return `${sentence(error.message)} It may or may not have been done; repeating it is safe.`;
  return sentence(error.message);
}
