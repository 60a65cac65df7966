"""What the tests and their ranks agree on: the model, and one boot of an engine."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODEL = str(Path(__file__).with_name("model"))  # It has no weights.
LAYERS, HEADS, HEAD_SIZE, BLOCKS = 4, 2, 64, 16
MOVED = [3, 4, 9]


@dataclass(frozen=True, kw_only=True)
class Shape:
    connector: str
    role: str
    prefill_tp: int
    decode_tp: int
    engine_id: str
    port: int
    """The bootstrap server's, or the first rank's side channel."""
    group_port: int
    seed: int
    log: str
    served_as: str = "tiny"
    block_size: int = 32
    other_version: bool = False
    """A method that the plug-in relies on takes other parameters."""
    failing_step: int | None = None
    """This step of the plug-in's start-up fails in the last rank."""

    @property
    def tp(self):
        return self.prefill_tp if self.role == "prefill" else self.decode_tp


def random_cache(seed, block_size):
    """Returns a whole engine's cache, as layer, K or V, block, token, head and value."""
    return np.random.default_rng(seed).integers(1, 1 << 14, (LAYERS, 2, BLOCKS, block_size, HEADS, HEAD_SIZE), np.int16)
