// The stream is read with fetch, because EventSource can carry a token only in the URL.

import { Refusal, namespacePath, open } from "./api.js";

// The server sends something at least every 5 s.
const SILENCE_MS = 11_000;

/** Follows a namespace, and reconnects, until the returned function is called. */
export function watch(namespace, { onEvent, onError }) {
  const stop = new AbortController();
  (async () => {
    for (let failures = 0; !stop.signal.aborted; failures++) {
      const began = Date.now();
      const error = await follow(namespace, stop.signal, onEvent).catch((thrown) => thrown);
      if (stop.signal.aborted) return;
      onError(error instanceof Refusal ? error : new Refusal("unavailable", "the stream broke off"));
      if (Date.now() - began > 5000) failures = 0;
      await new Promise((wake) => setTimeout(wake, Math.min(250 * 2 ** failures, 4000) * (0.5 + Math.random() / 2)));
    }
  })();
  return () => stop.abort();
}

/** Reads one connection, and always ends by throwing. */
async function follow(namespace, stopped, onEvent) {
  const connection = new AbortController();
  let timer;
  const resetSilenceTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => connection.abort(), SILENCE_MS);
  };
  try {
    resetSilenceTimer();
    const reply = await open(`${namespacePath(namespace)}/watch`, { signal: AbortSignal.any([stopped, connection.signal]) });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    const parse = eventParser(onEvent);
    for (;;) {
      const { done, value } = await reader.read();
      if (done || stopped.aborted) throw new Refusal("unavailable", "the registry ended the stream");
      resetSilenceTimer();
      parse(value);
    }
  } catch (error) {
    throw connection.signal.aborted ? new Refusal("unavailable", `the stream was silent for ${SILENCE_MS / 1000} s`) : error;
  } finally {
    clearTimeout(timer);
    connection.abort();
  }
}

/** The registry sends each event as a line with its name and a line of JSON. */
function eventParser(onEvent) {
  let partial = "";
  let name = "";
  return (chunk) => {
    const lines = chunk.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event:")) name = line.slice("event:".length).trim();
      if (line.startsWith("data:")) onEvent(name, JSON.parse(line.slice("data:".length)));
    }
  };
}
