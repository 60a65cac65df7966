"""Clients that keep a router busy, and compare each answer with a single engine's."""

import http.client
import itertools
import json
import threading
import time
from dataclasses import dataclass

from fleet import send
from serving import REQUEST_PATIENCE, question

from registry_process import eventually

STREAM_TOKENS = 300
SHORT = {word: question(word) for word in ("apple", "tiger", "garden", "window")}
STREAMS = {"stream": question("lantern") | {"max_tokens": STREAM_TOKENS, "ignore_eos": True}}
# The engines share their cores with the ones that are starting.
_PAUSE = 0.5


class Failed(Exception):
    pass


def answer(url: str, body: dict) -> str:
    """Streams a completion, and raises Failed if it is refused, cut or short of tokens."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with send(f"{url}/v1/completions", body) as stream:
            events = [line.removeprefix(b"data:").strip() for line in stream if line.startswith(b"data:")]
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
    return {key: answer(url, body) for key, body in (SHORT | STREAMS).items()}


@dataclass(frozen=True)
class Outcome:
    key: str
    sent: float
    ended: float
    failure: str = ""
    wrong_text: str | None = None


class Traffic:
    """One client of short requests and one of long streams. Leaving the block lets both finish."""

    def __init__(self, url: str, expected: dict[str, str]) -> None:
        self.outcomes: list[Outcome] = []
        self._url, self._expected, self._stop = url, expected, threading.Event()
        self._clients = [threading.Thread(target=self._run, args=[b], daemon=True) for b in (SHORT, STREAMS)]

    def __enter__(self) -> "Traffic":
        for client in self._clients:
            client.start()
        try:
            eventually(lambda: self.outcomes, REQUEST_PATIENCE)
        except BaseException:
            self._stop.set()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        for client in self._clients:
            client.join()
        streams = sum(outcome.key in STREAMS for outcome in self.outcomes)
        print(f"\nmeasured: {len(self.failures())} of {len(self.outcomes)} requests failed; {streams} were streams")
        assert [outcome for outcome in self.outcomes if outcome.wrong_text is not None] == [], self._expected

    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.failure]

    def await_more(self, count: int = 8) -> None:
        """Waits for the end of so many short requests that are sent from now on."""
        now = time.monotonic()

        def enough() -> bool:
            assert all(client.is_alive() for client in self._clients)
            return sum(outcome.key in SHORT and outcome.sent > now for outcome in self.outcomes) >= count

        eventually(enough, 5 * REQUEST_PATIENCE)

    def _run(self, bodies: dict[str, dict]) -> None:
        for key, body in itertools.cycle(bodies.items()):
            sent, failure, wrong_text = time.monotonic(), "", None
            try:
                text = answer(self._url, body)
                wrong_text = None if text == self._expected[key] else text
            except Failed as error:
                failure = str(error)
            self.outcomes.append(Outcome(key, sent, time.monotonic(), failure, wrong_text))
            if self._stop.wait(_PAUSE):
                return
