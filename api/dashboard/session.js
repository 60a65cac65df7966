// The watch and the cached replies for one namespace and one token.

import { enginePath, namespacePath } from "./api.js";
import { Fleet } from "./fleet.js";
import { Replies } from "./replies.js";
import { watch } from "./watch.js";

export class Session {
  fleet = new Fleet();
  /** Why the stream is not being read, or null. */
  error = null;
  live = false;
  lastEventAt = 0;
  /** Counts the events that may have changed what the registry would answer. */
  #changes = 0;
  #stop = () => {};
  #onChange;

  constructor(namespace, onChange) {
    this.namespace = namespace;
    this.replies = new Replies(onChange);
    this.#onChange = onChange;
  }

  resume() {
    this.pause();
    this.#stop = watch(this.namespace, {
      onEvent: (event, data) => {
        this.fleet.apply(event, data);
        if (event !== "bookmark") this.#changes++;
        Object.assign(this, { error: null, live: true, lastEventAt: Date.now() });
        this.#onChange();
      },
      onError: (error) => {
        Object.assign(this, { error, live: false });
        this.#onChange();
      },
    });
  }

  pause() {
    this.#stop();
    this.live = false;
  }

  /** The watched engines by name, with those that went down too long ago for a snapshot. */
  engines() {
    if (!this.fleet.synced) return new Map();
    return new Map([...(this.downEngines().value?.engines ?? []).map((engine) => [engine.name, engine]), ...this.fleet.engines]);
  }

  // What follows returns a Reply, unless it says otherwise.

  downEngines() {
    return this.replies.read(`${namespacePath(this.namespace)}/engines?state=down`, { maxAge: 60_000 });
  }

  enginesOn(host) {
    return this.#ofFleet(`engines?${new URLSearchParams({ host, state: "all" })}`);
  }

  history(engine) {
    return this.replies.read(`${enginePath(engine)}/history`, { subject: engine.boot_id, stamp: `${engine.state} ${engine.reason}` });
  }

  ranks(engine) {
    return this.replies.read(`${enginePath(engine)}/ranks`,
      { subject: engine.boot_id, stamp: `${engine.state} ${engine.version}`, maxAge: 2000 });
  }

  plan(producer, consumer) {
    const path = `${namespacePath(this.namespace)}/plan?producer=${producer.name}&consumer=${consumer.name}`;
    // A provisional spec may change within a boot, and engine ids come with the workers.
    const stamp = JSON.stringify([producer, consumer].map((e) => [e.version, e.provisional && e]));
    return this.replies.read(path, { subject: `${producer.boot_id} ${consumer.boot_id}`, stamp });
  }

  /** Reads something that follows the whole fleet, and the time too. */
  #ofFleet(path) {
    return this.replies.read(`${namespacePath(this.namespace)}/${path}`, { stamp: this.#changes, maxAge: 5000 });
  }

  findings() {
    return this.fleet.synced ? this.#ofFleet("findings") : {};
  }

  pools() {
    return this.#ofFleet("pools");
  }

  /** The sides that could not serve without the engine. */
  gaps(engine) {
    return this.#ofFleet(`pools?without=${engine.name}`);
  }

  cordons() {
    return this.#ofFleet("cordons");
  }

  feeds() {
    return this.#ofFleet("feeds");
  }

  events(engine, limit) {
    return this.#ofFleet(`events?order=newest&limit=${limit}${engine ? `&engine=${engine.name}` : ""}`);
  }

  matches(text) {
    if (!text.trim()) return { value: { matches: [] } };
    const query = new URLSearchParams({ q: text.trim(), consistency: "cached" });
    return this.replies.read(`v1/resolve?${query}`, { stamp: this.#changes, maxAge: 10_000 });
  }

  /** The replica's status, or undefined. The stream says that the registry is unsettled; only the status says why. */
  status() {
    if (!this.live) return undefined;
    const { settled } = this.fleet;
    return this.replies.read("v1/status?consistency=cached", { subject: settled, maxAge: settled ? 60_000 : 1000 }).value;
  }

  namespaces() {
    if (this.error?.code === "unauthenticated") return {};
    return this.replies.read("v1/namespaces?consistency=cached&findings=true", { maxAge: 10_000 });
  }
}
