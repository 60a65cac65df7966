// The keys of the lists that are unfolded. They outlast a reload, as the place on the page depends on them.

import { load, save } from "./storage.js";

export const folds = new Set(JSON.parse(load("sessionStorage", "folds") || "[]"));

addEventListener("pagehide", () => save("sessionStorage", "folds", JSON.stringify([...folds])));
