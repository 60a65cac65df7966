import { load, save } from "./storage.js";

const THEMES = ["", "light", "dark"];

/** The button steps from the system's theme to light and dark. */
export function bindThemeButton(button) {
  let theme;
  const use = (chosen) => {
    theme = chosen;
    document.documentElement.dataset.theme = theme;
    button.textContent = `Theme: ${theme || "auto"}`;
    save("localStorage", "theme", theme);
  };
  use(load("localStorage", "theme"));
  button.onclick = () => use(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
}
