import socket
from pathlib import Path

from ports import RUN, free_port


def test_the_rigs_ports_are_not_the_kernels_to_give_and_are_handed_out_once():
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    first = free_port()
    with socket.create_server(("127.0.0.1", first + RUN + 1)):
        ports = [first] + [free_port() for _ in range(50)]
    assert len(set(ports)) == 51
    assert first + RUN not in ports
    assert max(ports) + RUN <= ephemeral
