"""Clients that keep a router busy, and compare each answer with a single engine's."""

import http.client
import itertools
import json
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from fleet import send
from serving import REQUEST_TIMEOUT, question

from registry_process import eventually

STREAM_TOKENS = 300
SHORT = {word: question(word) for word in ("apple", "tiger", "garden", "window")}
BODIES = SHORT | {"stream": question("lantern") | {"max_tokens": STREAM_TOKENS, "ignore_eos": True}}
# The engines share their cores with the ones that are starting.
_PAUSE = 1.0


class Failed(Exception):
    pass


def answer(url: str, body: dict, began: threading.Event | None = None) -> str:
    """Streams a completion, and raises Failed if it is refused, cut or short of tokens."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    events = []
    try:
        with send(f"{url}/v1/completions", body) as stream:
            for line in stream:
                if line.startswith(b"data:"):
                    events.append(line.removeprefix(b"data:").strip())
                    if began:
                        began.set()
    except (OSError, http.client.HTTPException) as error:
        raise Failed(repr(error)) from error
    chunks = [json.loads(event) for event in events if event != b"[DONE]"]
    if events[-1:] != [b"[DONE]"] or not chunks or any("error" in chunk for chunk in chunks):
        raise Failed(f"the stream ended with {events[-3:]}")
    tokens = (chunks[-1].get("usage") or {}).get("completion_tokens")
    if body.get("ignore_eos") and tokens != body["max_tokens"]:
        raise Failed(f"the stream had {tokens} of {body['max_tokens']} tokens")
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def answers_of(url: str) -> dict[str, str]:
    return {key: answer(url, body) for key, body in BODIES.items()}


@dataclass(frozen=True)
class Outcome:
    key: str
    sent: float
    ended: float
    failure: str = ""
    wrong_text: str | None = None


class Traffic:
    """A client of short requests, and the long streams that are asked for. Leaving the block lets all finish."""

    def __init__(self, url: str, expected: dict[str, str]) -> None:
        self.outcomes: list[Outcome] = []
        self._url, self._expected, self._stop = url, expected, threading.Event()
        self._pool = ThreadPoolExecutor()
        self._clients: list[Future] = []

    def __enter__(self) -> "Traffic":
        self._clients.append(self._pool.submit(self._send_short_requests))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()
        streams = sum(outcome.key not in SHORT for outcome in self.outcomes)
        print(f"\nmeasured: {len(self.failures())} of {len(self.outcomes)} requests failed; {streams} were streams")
        assert [outcome for outcome in self.outcomes if outcome.wrong_text is not None] == [], self._expected

    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.failure]

    def begin_stream(self) -> None:
        """Returns at a long stream's first token, so that what the caller does next happens in the middle of it."""
        began = threading.Event()
        stream = self._pool.submit(self._send, "stream", began)
        self._clients.append(stream)
        eventually(lambda: began.is_set() or stream.done(), 2 * REQUEST_TIMEOUT)

    def await_more(self, count: int = 6) -> None:
        """Waits for the end of so many short requests that are sent from now on."""
        now = time.monotonic()

        def enough() -> bool:
            assert not self._clients[0].done(), self._clients[0].exception()
            return sum(outcome.key in SHORT and outcome.sent > now for outcome in self.outcomes) >= count

        eventually(enough, 5 * REQUEST_TIMEOUT)

    def _send_short_requests(self) -> None:
        for key in itertools.cycle(SHORT):
            self._send(key)
            if self._stop.wait(_PAUSE):
                return

    def _send(self, key: str, began: threading.Event | None = None) -> None:
        sent, failure, wrong_text = time.monotonic(), "", None
        try:
            text = answer(self._url, BODIES[key], began)
            wrong_text = None if text == self._expected[key] else text
        except Failed as error:
            failure = str(error)
        self.outcomes.append(Outcome(key, sent, time.monotonic(), failure, wrong_text))
