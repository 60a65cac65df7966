// What the page shows is in the URL's fragment, so that any view can be linked to.

const NAME = /^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$/;
const NAMES = ["ns", "engine", "producer", "consumer"];
const NO_PANEL = { engine: "", producer: "", consumer: "" };

/** Names go into the paths of requests, so one that the registry would refuse is dropped. */
export function route() {
  const given = new URLSearchParams(location.hash.slice(1));
  const names = NAMES.map((key) => [key, NAME.test(given.get(key) ?? "") ? given.get(key) : ""]);
  return { ...Object.fromEntries(names), q: given.get("q") ?? "", state: given.get("state") ?? "" };
}

export function link(from, changes) {
  return `#${new URLSearchParams(Object.entries({ ...from, ...changes }).filter(([, value]) => value))}`;
}

export const overviewLink = (from) => link(from, NO_PANEL);
export const engineLink = (from, engine) => link(from, { ...NO_PANEL, engine });
export const pairLink = (from, producer, consumer) => link(from, { engine: "", producer, consumer });
