"""Runs a command in a network namespace that has only loopback, where one can be made.

NIXL and Mooncake listen on every interface. Without a namespace they still advertise and dial only loopback.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def main(command: list[str]) -> None:
    if command[0] == "--inside":
        with socket.socket() as sock:
            fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        os.execvp(command[1], command[1:])
    for flags in (["--net"], ["--net", "--map-root-user"]) if shutil.which("unshare") else ():
        enter = ["unshare", *flags, sys.executable, __file__, "--inside"]
        if subprocess.run([*enter, "true"], capture_output=True).returncode == 0:
            print("running in a loopback-only network namespace", flush=True)
            os.execvp("unshare", [*enter, *command])
    print("no network namespace can be made here: the transfer engines will listen on every interface", flush=True)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
