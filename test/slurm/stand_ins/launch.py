"""What the stand-ins for both engines do once they have read their flags."""

import json
import os
import signal
import socket
import sys
import time

# Two seconds are more than the stand-in gives its requests after SIGTERM, so that only a drain saves them.
REQUEST_NANOSECONDS = int(os.environ.get("STAND_IN_REQUEST_SECONDS", "2")) * 10**9


def serve(options: dict[str, object], node_rank: int, head: str | None) -> None:
    """The nodes meet at the head's address. Then the first serves, and the others wait for their end."""
    if nodes := int(os.environ["SLURM_JOB_NUM_NODES"]) - 1:
        assert head
        host, port = head.split(":")
        if node_rank > 0:
            while socket.socket().connect_ex((host, int(port))) != 0:
                time.sleep(0.1)
            signal.pause()
        with socket.create_server((host, int(port))) as listener:
            for _ in range(nodes):
                listener.accept()
    time.sleep(float(os.environ.get("STAND_IN_LOAD_SECONDS", "0")))
    if code := os.environ.get("STAND_IN_EXIT_CODE"):
        sys.exit(int(code))
    own = {"RankHost": socket.gethostbyname(socket.gethostname()), "RequestTime": REQUEST_NANOSECONDS}
    os.execv(os.environ["STAND_IN"], ["standin", json.dumps(options | own)])
