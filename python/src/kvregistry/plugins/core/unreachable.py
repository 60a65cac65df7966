"""Tells the agent of the peers whose handshake keeps failing, so that the registry can name them."""

import threading

from ...engine import Summary
from .agent import Stream

_FAILURES_TO_REPORT = 2


class Unreachable:
    """Keeps each peer's failed handshakes until one succeeds or the peer is gone. No method waits for the agent."""

    def __init__(self, agent_path: str) -> None:
        self._stream = Stream(agent_path) if agent_path else None
        self._lock = threading.Lock()
        self._failures: dict[tuple[str, int], tuple[int, dict[str, str]]] = {}
        self._asker = ""
        self._sent: list[dict[str, str]] | None = None

    def failed(self, asker: str, key: str, dp: int, peer: Summary, error: Exception) -> None:
        entry = {"name": peer.name, "boot_id": peer.boot_id, "detail": f"the handshake fails: {error}"}
        with self._lock:
            count, first = self._failures.get((key, dp), (0, entry))
            self._failures[key, dp], self._asker = (count + 1, first), asker
            self._send()

    def forget(self, key: str, dp: int | None = None) -> None:
        """Takes back the failures of one of a key's DP ranks, or of all."""
        with self._lock:
            self._failures = {
                at: value for at, value in self._failures.items() if at[0] != key or dp not in (None, at[1])
            }
            self._send()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _send(self) -> None:
        entries = [entry for count, entry in self._failures.values() if count >= _FAILURES_TO_REPORT]
        if self._stream is None or entries == (self._sent or []):
            return
        self._stream.send({"asker": self._asker, "unreachable": entries})
        if self._sent is None:
            self._stream.start()
        self._sent = entries
