// What the page believes after the events so far, by the rule that every client follows: an unsettled
// registry is not believed where lost leases or lost data could explain what it reports.

// A snapshot lists a down engine for this long.
const RECENTLY_DOWN_MS = 10 * 60_000;

export const endedForGood = (engine) => engine.state === "down" && engine.reason !== "expired";

export class Fleet {
  synced = false;
  settled = false;
  engines = new Map();
  /** The reports that wait until the registry settles. Null stands for "absent". */
  deferred = new Map();
  #downSince = new Map();

  apply(event, data) {
    if (event === "snapshot") {
      this.synced = true;
      this.settled = data.settled;
      const listed = new Map(data.engines.map((engine) => [engine.name, engine]));
      for (const name of new Set([...this.engines.keys(), ...listed.keys()])) this.#reconcile(name, listed.get(name) ?? null);
    } else if (event === "bookmark") {
      this.settled = data.settled;
      if (this.settled) this.#applyDeferred();
    } else if (event === "engine" || (event === "down" && !this.#knowsSuccessor(data))) {
      this.#reconcile(data.name, data);
    }
  }

  /** Whether a later boot has been reported, which the end of this one must not remove. */
  #knowsSuccessor(down) {
    const known = this.engines.get(down.name);
    const live = known?.state === "down" ? undefined : known;
    if (live && live.boot_id === down.superseded_by) return true;
    const last = this.deferred.get(down.name) ?? live;
    return Boolean(last) && last.boot_id !== down.boot_id && last.generation > down.generation;
  }

  #applyDeferred() {
    for (const [name, reported] of this.deferred) this.#reconcile(name, reported);
    for (const [name, since] of this.#downSince) if (Date.now() - since > RECENTLY_DOWN_MS) this.#reconcile(name, null);
  }

  #reconcile(name, reported) {
    const known = this.engines.get(name);
    if (!this.settled && known && mayBeDataLoss(known, reported)) {
      this.deferred.set(name, reported);
      return;
    }
    this.deferred.delete(name);
    if (reported) this.engines.set(name, reported);
    else this.engines.delete(name);
    if (reported?.state === "down") this.#downSince.set(name, Date.now());
    else this.#downSince.delete(name);
  }
}

/** Whether lost leases or data could explain this report, null for "absent", instead of the known boot. */
function mayBeDataLoss(known, reported) {
  if (!reported) return true;
  if (reported.boot_id !== known.boot_id) return reported.generation < known.generation;
  if (endedForGood(reported)) return false;
  return endedForGood(known) || reported.generation < known.generation || reported.state === "down" || reported.state === "incomplete";
}
