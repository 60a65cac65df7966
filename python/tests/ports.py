"""Ports for programs that bind them long after they were picked, or again after a restart."""

import contextlib
import itertools
import socket

# The kernel gives ports from 32768 up to any socket that asks, and Mooncake takes its own from 15000 up.
FIRST, END = 10000, 15000
RUN = 8  # An engine adds its rank to a port that it is given.

_starts = itertools.cycle(range(FIRST, END, RUN))


def free_port() -> int:
    """Returns the first of RUN unused ports. Call it in one process of a network namespace that the tests own."""
    for start in itertools.islice(_starts, (END - FIRST) // RUN):
        with contextlib.suppress(OSError):
            for port in range(start, start + RUN):
                socket.create_server(("127.0.0.1", port)).close()
            return start
    raise RuntimeError(f"every port from {FIRST} to {END} is in use")
