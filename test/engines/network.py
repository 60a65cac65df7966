"""Hosts made of network namespaces, on a front network and a fabric with no route out. The test's own is the switch."""

import contextlib
import fcntl
import multiprocessing
import os
import queue
import struct
import subprocess
import threading
import time
from pathlib import Path

from fleet import Program

from registry_process import eventually

FRONT, FABRIC = "192.0.2", "198.51.100"
ROUND_TRIP = 0.020
_MTU = 9000
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def _ip(command, enter=()):
    subprocess.run([*enter, "ip", *command.split()], check=True)


def _tap(name, bridge):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    _ip(f"link set dev {name} mtu {_MTU} master {bridge} up")
    return tap


def _delay(source, sink):
    """Passes on each frame after half a round trip. Not every kernel has netem."""
    frames = queue.SimpleQueue()

    def send():
        for due, frame in iter(frames.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            os.write(sink, frame)

    threading.Thread(target=send, daemon=True).start()
    while frame := os.read(source, 2 * _MTU):
        frames.put((time.monotonic() + ROUND_TRIP / 2, frame))


@contextlib.contextmanager
def switch():
    """Makes the networks. The fabric has a near and a far half, and the test has an address only on the front."""
    with contextlib.ExitStack() as stack:
        for bridge in ("front", "near", "far"):
            _ip(f"link add name {bridge} mtu {_MTU} up type bridge")
            stack.callback(_ip, f"link delete dev {bridge}")
        _ip(f"address add {FRONT}.254/24 dev front")
        taps = _tap("to-far", "near"), _tap("to-near", "far")
        for source, sink in (taps, taps[::-1]):
            stack.callback(os.close, source)
            line = multiprocessing.get_context("fork").Process(target=_delay, args=(source, sink), daemon=True)
            line.start()
            stack.callback(line.join)
            stack.callback(line.kill)
        yield


def set_uplink(state):
    """Takes the link between the fabric's halves "down" or "up". No host sees its own link change."""
    _ip(f"link set dev to-far {'master near' if state == 'up' else 'nomaster'}")


class Host:
    """A machine with a name of its own. fabric is "near", "far" or None."""

    def __init__(self, directory, name, number, fabric=None):
        self.directory, self.name, self.number, self.side = directory, name, number, fabric
        self.front, self.fabric = f"{FRONT}.{number}", f"{FABRIC}.{number}"
        self._programs, self._ports = [], {}
        self._holder = subprocess.Popen(["unshare", "--net", "--uts", "cat"], stdin=subprocess.PIPE)
        eventually(lambda: Path(f"/proc/{self._holder.pid}/comm").read_text() == "cat\n")
        self.enter = ["nsenter", "--target", str(self._holder.pid), "--net", "--uts"]
        subprocess.run([*self.enter, "hostname", name], check=True)
        _ip("link set dev lo up", self.enter)
        for interface, bridge, address in (("eth0", "front", self.front), ("ib0", fabric, self.fabric)):
            if bridge:
                port = self._ports[interface] = f"{interface}-{number}"
                # A machine keeps its hardware address when it restarts.
                peer = f"name {interface} mtu {_MTU} address 02:00:00:00:0{len(self._ports)}:{number:02x}"
                peer += f" netns {self._holder.pid}"
                _ip(f"link add name {port} mtu {_MTU} master {bridge} up type veth peer {peer}")
                _ip(f"address add {address}/24 dev {interface}", self.enter)
                _ip(f"link set dev {interface} up", self.enter)

    @property
    def alive(self):
        return self._holder.poll() is None

    def run(self, label, command, env):
        log = self.directory / f"{self.name}-{label}-{self._holder.pid}.log"
        self._programs.append(Program(log, [*self.enter, *map(str, command)], env))
        return self._programs[-1]

    def set_fabric(self, state):
        """Takes the switch's port "down", as a pulled cable does, or "up"."""
        _ip(f"link set dev {self._ports['ib0']} {state}")

    def bytes_received(self, interface):
        lines = Path(f"/proc/{self._holder.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == f"{interface}:")

    def lose_power(self):
        """The links go first, so that no peer hears a connection close."""
        while self._ports:
            _ip(f"link delete dev {self._ports.popitem()[1]}")
        for program in self._programs:
            program.kill()
        self._holder.communicate()
