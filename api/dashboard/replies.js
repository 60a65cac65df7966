// A cache of GET replies, for what the watch does not carry. Views read it each time they are drawn.

import { call } from "./api.js";

// A browser opens six connections to a server. The watch has one, and a drain must find one free.
const MAX_IN_FLIGHT = 3;
const RETRY_MS = 3000;
// In a busy fleet, stamps change all the time.
const REST_MS = 500;
const LATE_MS = 3000;

/** The last value, and the error of the last try. Both are absent at first. */
class Reply {
  /** When the value was read, when the last try ended, and since when another has been due. */
  valueAt;
  triedAt;
  dueAt;

  get age() {
    return performance.now() - this.valueAt;
  }

  get late() {
    return !this.error && performance.now() - this.dueAt > LATE_MS;
  }

  /** Whether the registry gives no answer. A refusal is one. */
  get failing() {
    return this.late || ["unavailable", "rate_limited", "internal"].includes(this.error?.code);
  }
}

export class Replies {
  #entries = new Map();
  #inFlight = 0;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /**
   * Returns a Reply. A value that was read for another subject, such as an earlier boot, is never returned.
   * When the stamp changes or maxAge passes, it is fetched again, and the old value is returned until then.
   */
  read(path, { subject = "", stamp = "", maxAge = Infinity } = {}) {
    const key = `${path} ${subject}`;
    if (!this.#entries.has(key)) this.#entries.set(key, new Reply());
    const entry = this.#entries.get(key);
    entry.wanted = true;
    const rested = entry.triedAt === undefined ? Infinity : performance.now() - entry.triedAt;
    if (rested >= (entry.stamp !== stamp ? REST_MS : entry.error ? RETRY_MS : maxAge)) {
      entry.dueAt ??= performance.now();
      if (!entry.loading && this.#inFlight < MAX_IN_FLIGHT) this.#load(entry, path, stamp);
    }
    return entry;
  }

  allAnswered() {
    return [...this.#entries.values()].every(({ triedAt }) => triedAt !== undefined);
  }

  anyFailing() {
    return [...this.#entries.values()].some(({ failing }) => failing);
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
      (value) => ({ value, error: null, valueAt: performance.now() }),
      (error) => ({ error }),
    );
    Object.assign(entry, outcome, { stamp, triedAt: performance.now(), dueAt: undefined, loading: false });
    this.#inFlight--;
    this.#onChange();
    setTimeout(this.#onChange, REST_MS);
  }
}
