// The dialog that asks before each write, and says what became of it.

import { h, render } from "./dom.js";
import { notice } from "./components.js";
import { sentence } from "./format.js";

const dialog = document.getElementById("confirm");
let asked;

/** Buttons that share a key keep the focus when one replaces the other. */
export function actionButton(view, action, key = action.verb) {
  const onclick = () => {
    render(dialog); // Nothing that was typed for another engine stays.
    asked = { action, redraw: view.redraw };
    drawConfirmation(view);
    dialog.showModal();
  };
  return h("button", { key, class: action.dangerous && "danger", onclick }, `${action.verb}…`);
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
  Object.assign(question, { sent: true, busy: true, error: null });
  question.redraw();
  const error = await question.action.send(fields).then(() => null, (thrown) => thrown);
  Object.assign(question, { busy: false, done: !error, error });
  if (asked === question && !error && !question.tooLate) dialog.close();
  // A browser lets a second Esc close any dialog.
  else if (asked === question && !dialog.open) dialog.showModal();
  question.redraw();
}

function drawConfirmation(view) {
  const question = asked;
  const { action, sent, busy, done } = question;
  const onsubmit = (event) => {
    event.preventDefault();
    submit(question, event.target.elements);
  };
  render(dialog, h("form", { onsubmit },
    h("h2", { id: "confirm-title" }, action.title),
    h("p.quiet", action.about),
    h("p", action.effect),
    action.fields,
    // Once it is sent, a change in the fleet may be its own doing.
    h("div", { role: "alert" }, sent ? outcome(question) : action.warning?.(view)),
    h("div.buttons",
      h("button", { type: "button", autofocus: action.dangerous, onclick: cancelConfirmation }, done ? "Close" : "Cancel"),
      !done && h("button.primary", { class: action.dangerous ? "danger" : "", "aria-disabled": busy && "true" }, action.verb))));
}

function outcome({ done, error, tooLate }) {
  if (error) return notice("bad", failure(error));
  if (done) return notice("warn", "It was done: the request had been sent before you cancelled.");
  return tooLate && notice("warn", "The request has been sent, and cannot be taken back. Waiting for the answer…");
}

function failure(error) {
  if (error.code === "superseded") return "Nothing was changed: the engine has restarted since you asked. Look at its new boot first.";
  if (error.code === "down" || error.code === "version_changed") return `Nothing was changed: ${error.message}.`;
  if (error.code === "unavailable") return `${sentence(error.message)} It may or may not have been done; repeating it is safe.`;
  return sentence(error.message);
}
