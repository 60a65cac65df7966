// Restarts and mismatched pairs, which summaries do not show. They are found with a bounded number of further requests.

const RESTART_WINDOW_MS = 3600_000;
export const MAX_HISTORIES = 30;
export const MAX_PLANS = 32;

/** Returns the newest boots that replaced another, by name, and whether some were not looked at. */
export function findRestarts(session, engines) {
  const since = Date.now() - RESTART_WINDOW_MS;
  const recent = engines
    .map((engine) => ({ engine, at: Date.parse(engine.started_at) }))
    .filter(({ at }) => at > since)
    .sort((a, b) => b.at - a.at);
  const found = new Map();
  let pending = false;
  for (const { engine } of recent.slice(0, MAX_HISTORIES)) {
    const boots = session.history(engine).value?.boots;
    pending ||= !boots;
    if (boots?.length > 1 && boots[0].boot_id === engine.boot_id) {
      const times = boots.slice(0, -1).filter((boot) => Date.parse(boot.started_at) > since).length;
      found.set(engine.name, { engine, previous: boots[1], times });
    }
  }
  return { found, pending, partial: recent.length > MAX_HISTORIES };
}

/** Groups the engines that agree in all that pairing depends on, so that one plan covers a group. */
function groupByPairingSpec(engines) {
  const shape = (e) => JSON.stringify([e.connector, e.model, e.kv, { ...e.parallel, dp: 0, dp_offset: 0 }, e.features, e.extra]);
  return [...Map.groupBy(engines, shape).values()];
}

/** Returns the ready engines that share a group and yet cannot pair, and whether some were not looked at. */
export function findMismatches(session, groups) {
  const found = [];
  let plans = 0;
  let pending = false;
  for (const { ready } of groups) {
    const consumerKinds = groupByPairingSpec(ready.decode);
    for (const producers of groupByPairingSpec(ready.prefill)) {
      for (const consumers of consumerKinds) {
        const consumer = consumers.find((engine) => engine !== producers[0]);
        if (!consumer) continue;
        plans++;
        if (plans > MAX_PLANS) return { found, pending, partial: true };
        const plan = session.plan(producers[0], consumer).value;
        pending ||= !plan;
        if (plan?.compatible === false) found.push({ producer: producers[0], consumer, pairs: producers.length * consumers.length, reasons: plan.reasons });
      }
    }
  }
  return { found, pending, partial: false };
}
