"""Pauses between attempts."""

import random


class Backoff:
    """Doubles from 50 ms to a limit, with jitter."""

    def __init__(self) -> None:
        # Engines seed the global generator: drawing from it would disturb their sampling, and give a fleet one jitter.
        self._random = random.Random()
        self.reset()

    def reset(self) -> None:
        self._pause = 0.05

    def jitter(self, seconds: float) -> float:
        return seconds * self._random.uniform(0.7, 1.0)

    def next(self, limit: float) -> float:
        pause = min(self._pause, limit)
        self._pause = pause * 2
        return self.jitter(pause)
