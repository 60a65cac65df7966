"""Debian's etcd, for tests that need replicas or a store that can be frozen."""

import contextlib
import socket

from stand_ins import Namespace

from registry_process import Process


@contextlib.contextmanager
def etcd_server(directory):
    """Yields the process and its address."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        clients, peers = (f"http://127.0.0.1:{s.getsockname()[1]}" for s in (a, b))
    command = [
        *["etcd", "--data-dir", directory, "--listen-client-urls", clients, "--advertise-client-urls", clients],
        *["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, f"--initial-cluster=default={peers}"],
    ]
    with Process(command, output="stderr") as etcd:
        yield etcd, clients


def is_settled(url: str) -> bool:
    try:
        return Namespace(url).call("GET", "/engines")["settled"]
    except AssertionError:
        return False
