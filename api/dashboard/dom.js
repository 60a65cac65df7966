// Views describe elements with h, and render changes the page to match. Elements
// that stay keep their focus and selection. Strings only ever become text.

const SVG = new Set(["svg", "g", "path", "rect", "text", "title"]);
const INVISIBLE = /[\p{Cc}\p{Bidi_Control}]/gu;

/** h("a.quiet", {href, key}, ...children). Children that are false, empty, null or undefined are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length > 0) props.class = [...classes, props.class ?? ""].join(" ").trim();
  return new View(tag, props, flatten(rest));
}

class View {
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

function flatten(children) {
  return children.flat(Infinity).filter((child) => child !== false && child !== "" && child != null);
}

/** Spells out the characters that would hide or reorder the text around them. */
function escapeInvisible(text) {
  return String(text).replace(INVISIBLE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const shown = new WeakMap();

/** Views that share a key are told apart by their order, so that none is lost or left behind. */
function identities(views) {
  const seen = new Map();
  return views.map((view, i) => {
    const id = `${view?.tag} ${view?.props?.key ?? i}`;
    seen.set(id, (seen.get(id) ?? 0) + 1);
    return `${seen.get(id)} ${id}`;
  });
}

export function render(parent, ...children) {
  patchChildren(parent, flatten(children));
}

function patchChildren(parent, views) {
  const present = [...parent.childNodes];
  const old = new Map(identities(present.map((node) => shown.get(node))).map((id, i) => [id, present[i]]));
  const nodes = identities(views).map((id, i) => {
    const node = old.get(id) ?? create(views[i]);
    old.delete(id);
    return patch(node, views[i]);
  });
  old.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(view) {
  if (!(view instanceof View)) return document.createTextNode("");
  return SVG.has(view.tag) ? document.createElementNS("http://www.w3.org/2000/svg", view.tag) : document.createElement(view.tag);
}

function patch(node, view) {
  const before = shown.get(node);
  if (before === view) return node;
  shown.set(node, view);
  if (!(view instanceof View)) {
    node.data = escapeInvisible(view);
    return node;
  }
  patchChildren(node, view.children);
  for (const name in before?.props) if (!(name in view.props)) set(node, name, null);
  for (const name in view.props) if (view.props[name] !== before?.props[name]) set(node, name, view.props[name]);
  return node;
}

function set(node, name, value) {
  if (name === "key") return;
  if (name.startsWith("on") || name === "selected") node[name] = value;
  else if (name.startsWith("--")) node.style.setProperty(name, value);
  else if (value === false || value == null) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : escapeInvisible(value));
}
