// What the page believes after the events so far, by the rule that every client follows.

// A snapshot lists a down engine for this long.
const RECENTLY_DOWN_MS = 10 * 60_000;

export const isFinal = (engine) => engine.state === "down" && engine.reason !== "expired";

export class Fleet {
  synced = false;
  settled = false;
  engines = new Map();
  /** What an unsettled registry said, and was not believed. Null stands for "absent". */
  doubted = new Map();
  #downSince = new Map();

  apply(event, data) {
    if (event === "snapshot") {
      this.synced = true;
      this.settled = data.settled;
      const listed = new Map(data.engines.map((engine) => [engine.name, engine]));
      for (const name of new Set([...this.engines.keys(), ...listed.keys()])) this.#hear(name, listed.get(name) ?? null);
    } else if (event === "bookmark") {
      this.settled = data.settled;
      if (this.settled) this.#catchUp();
    } else if (event === "engine" || event === "down") {
      this.#hear(data.name, data);
    }
  }

  #catchUp() {
    for (const [name, theirs] of this.doubted) this.#hear(name, theirs);
    for (const [name, since] of this.#downSince) if (Date.now() - since > RECENTLY_DOWN_MS) this.#hear(name, null);
  }

  #hear(name, theirs) {
    const ours = this.engines.get(name);
    if (!this.settled && ours && isDoubtful(ours, theirs)) {
      this.doubted.set(name, theirs);
      return;
    }
    this.doubted.delete(name);
    if (theirs) this.engines.set(name, theirs);
    else this.engines.delete(name);
    if (theirs?.state === "down") this.#downSince.set(name, Date.now());
    else this.#downSince.delete(name);
  }
}

/** Whether the registry might say theirs only because it has lost leases or data. */
function isDoubtful(ours, theirs) {
  if (!theirs) return true;
  if (theirs.boot_id !== ours.boot_id) return theirs.generation < ours.generation;
  if (isFinal(theirs)) return false;
  return isFinal(ours) || theirs.generation < ours.generation || theirs.state === "down" || theirs.state === "incomplete";
}
