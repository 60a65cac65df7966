// A browser that blocks storage throws on any use of it. The page then works, and forgets on reload.

export function load(area, key) {
  try {
    return window[area].getItem(`kvregistry.${key}`) ?? "";
  } catch {
    return "";
  }
}

export function save(area, key, value) {
  try {
    if (value) window[area].setItem(`kvregistry.${key}`, value);
    else window[area].removeItem(`kvregistry.${key}`);
  } catch {
    // See above.
  }
}
