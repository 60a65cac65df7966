// What the page shows is in the URL's fragment, so that any view can be linked to.

const NAME = /^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$/;
const NO_PANEL = { engine: "", producer: "", consumer: "" };
export const NO_FILTER = { q: "", state: "", pool: "", host: "" };

/** Names go into the paths of requests, so one that the registry would refuse is dropped. */
export function route() {
  let given = new URLSearchParams(location.hash.slice(1));
  // The rest of such a link would be taken for the default namespace's.
  if (given.get("ns") && !NAME.test(given.get("ns"))) given = new URLSearchParams();
  const names = ["ns", ...Object.keys(NO_PANEL)].map((key) => [key, NAME.test(given.get(key) ?? "") ? given.get(key) : ""]);
  return Object.fromEntries([...names, ...Object.keys(NO_FILTER).map((key) => [key, given.get(key) ?? ""])]);
}

export const namespaceOf = ({ ns }) => ns || "default";
/** The engine or the pair that is open, or "". */
export const subjectOf = ({ engine, producer, consumer }) => (producer && consumer ? `${producer} → ${consumer}` : engine);

export function link(from, changes) {
  return `#${new URLSearchParams(Object.entries({ ...from, ...changes }).filter(([, value]) => value))}`;
}

export const overviewLink = (from) => link(from, NO_PANEL);
export const engineLink = (from, engine) => link(from, { ...NO_PANEL, engine });
export const pairLink = (from, producer, consumer) => link(from, { engine: "", producer, consumer });
/** Replaces all filters. */
export const filterLink = (from, filter) => link(from, { ...NO_FILTER, ...filter });

/** Changes the URL in place, with no entry in the history and no event. */
export const amend = (changes) => history.replaceState(history.state, "", link(route(), changes));
