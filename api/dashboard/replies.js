// A cache of GET replies, for what the watch does not carry. Views read it each time they are drawn.

import { call } from "./api.js";

// A browser opens six connections to a server. The watch has one, and a drain must find one free.
const MAX_IN_FLIGHT = 3;
const RETRY_MS = 3000;
// In a busy fleet, stamps change all the time.
const REST_MS = 500;

export class Replies {
  #entries = new Map();
  #inFlight = 0;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /**
   * Returns {value, error}; both are absent at first. A value that was read for
   * another subject, such as an earlier boot, is never returned. When the stamp changes or
   * maxAge passes, it is fetched again, and the old value is returned until then.
   */
  read(path, { subject = "", stamp = "", maxAge = Infinity } = {}) {
    const key = `${path} ${subject}`;
    if (!this.#entries.has(key)) this.#entries.set(key, {});
    const entry = this.#entries.get(key);
    entry.wanted = true;
    const age = entry.at === undefined ? Infinity : performance.now() - entry.at;
    const due = age >= (entry.stamp !== stamp ? REST_MS : entry.error ? RETRY_MS : maxAge);
    if (due && !entry.loading && this.#inFlight < MAX_IN_FLIGHT) this.#load(entry, path, stamp);
    return entry;
  }

  /** Forgets what nobody has read since the last sweep. */
  sweep() {
    for (const [key, entry] of this.#entries) {
      if (!entry.wanted) this.#entries.delete(key);
      entry.wanted = false;
    }
  }

  async #load(entry, path, stamp) {
    entry.loading = true;
    this.#inFlight++;
    const outcome = await call("GET", path).then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    Object.assign(entry, outcome, { stamp, at: performance.now(), loading: false });
    this.#inFlight--;
    this.#onChange();
    setTimeout(this.#onChange, REST_MS);
  }
}
