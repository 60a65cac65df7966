import signal
import socket

import pytest

# Ending the run must still reach the fixtures' teardown, which stops the engines.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_sessionstart(session):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("the engines listen on every interface, so this needs a network namespace that has only loopback")
