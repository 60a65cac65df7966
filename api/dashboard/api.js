// Paths are relative, so that the page also works under a proxy's prefix.

import { setClock } from "./clock.js";
import { token } from "./token.js";

const TIMEOUT_MS = 10_000;

/** An error with one of the registry's codes. Not reaching it is "unavailable". */
export class Refusal extends Error {
  constructor(code, detail) {
    super(detail);
    this.code = code;
  }
}

export const namespacePath = (namespace) => `v1/namespaces/${namespace}`;
export const enginePath = (engine) => `${namespacePath(engine.namespace)}/engines/${engine.name}`;

export async function open(path, options) {
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  const reply = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Refusal("unavailable", "the registry does not answer");
  });
  setClock(reply.headers.get("Date"));
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => null);
  throw new Refusal(problem?.code ?? "unavailable", problem?.detail ?? `the server answered ${reply.status}`);
}

export async function call(method, path, body) {
  const reply = await open(path, { method, body: body && JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) });
  return reply.status === 204 ? null : reply.json();
}
