"""The real server, and other children, as processes."""

import functools
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
SOURCE = ROOT / "python" / "src"
WAIT_TIMEOUT = 60


@functools.cache
def binary() -> str:
    given = os.environ.get("KVREGISTRY_TEST_BINARY")
    if given:
        return given
    path = ROOT / "bin" / "kvregistry"
    subprocess.run(["go", "build", "-o", path, "./cmd/kvregistry"], cwd=ROOT, check=True)
    return str(path)


def clean_environment() -> dict[str, str]:
    """Leaves out the settings of whoever runs the tests, which may name a real registry."""
    return {key: value for key, value in os.environ.items() if not key.startswith("KVREGISTRY_")}


def eventually(condition, timeout: float = WAIT_TIMEOUT):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)


class Process:
    """A process of which one output is read as lines."""

    def __init__(self, command, env=None, output="stdout") -> None:
        self.process = subprocess.Popen(
            [str(part) for part in command],
            env=clean_environment() | (env or {}),
            stdin=subprocess.PIPE,
            text=True,
            **{output: subprocess.PIPE},
        )
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[getattr(self.process, output)], daemon=True).start()

    def _read(self, stream) -> None:
        with stream:
            for line in stream:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info) -> None:
        self.kill()

    def line(self) -> str:
        line = self._lines.get(timeout=WAIT_TIMEOUT)
        assert line is not None, f"{self.process.args} ended with status {self.process.wait(WAIT_TIMEOUT)}"
        return line

    def line_matching(self, pattern: str) -> str:
        """Skips to the next line that has the pattern. Those before it go to stderr, for a failing test's report."""
        while True:
            line = self.line()
            if re.search(pattern, line):
                return line
            print(line, file=sys.stderr)

    def say(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def kill(self, how: int = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait(WAIT_TIMEOUT)
        self.process.stdin.close()


class Child(Process):
    """A Python process that can import the package and the examples."""

    def __init__(self, *args, env=None) -> None:
        path = os.pathsep.join(map(str, [SOURCE, EXAMPLES]))
        super().__init__([sys.executable, *args], {"PYTHONPATH": path} | (env or {}))


class RegistryProcess:
    """`kvregistry serve` on its embedded etcd. A later start() has the same address and data."""

    def __init__(self, data_dir, *flags, port=0) -> None:
        self.data_dir, self.flags, self._port = data_dir, flags, port
        self.url = ""
        self._running = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info) -> None:
        self.kill()

    def start(self, settle: str = "0s"):
        listen = self.url.partition("://")[2] or f"127.0.0.1:{self._port}"
        command = [binary(), "serve", "--listen", listen, "--data-dir", self.data_dir, "--settle", settle, *self.flags]
        self._running = Process(command, output="stderr")
        try:
            line = self._running.line_matching('"listening"')
        except BaseException:
            self.kill()
            raise
        self.url = json.loads(line)["url"]
        return self

    def stop(self) -> None:
        self.kill(signal.SIGTERM)

    def kill(self, how: int = signal.SIGKILL) -> None:
        if self._running is not None:
            self._running.kill(how)
            self._running = None
