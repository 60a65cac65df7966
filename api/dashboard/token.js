import { load, save } from "./storage.js";

const dialog = document.getElementById("token-dialog");
let current = load("sessionStorage", "token");

export const token = () => current;

export function askForToken() {
  if (!dialog.open) dialog.showModal();
}

export function onTokenChange(changed) {
  const form = dialog.querySelector("form");
  const use = (value) => {
    current = value;
    save("sessionStorage", "token", value);
    dialog.close();
    changed();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    use(form.elements.token.value.trim());
  };
  form.elements.forget.onclick = () => use("");
  form.elements.cancel.onclick = () => dialog.close();
  dialog.onclose = () => form.reset();
}
