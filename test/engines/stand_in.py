"""The stand-in engine of the Go tests, under an agent. It moves no KV, but a decoder fails a wrong pair."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fleet import Engine
from serving import get

from registry_process import ROOT, binary

BODY = {"model": "stand-in", "prompt": "hello", "max_tokens": 8}
PROGRAM = ROOT / "bin" / "standin"


class StandIn(Engine):
    """Its command is the stand-in's options, and then flags for the agent."""

    def _wrap(self, command, env):
        options, *flags = self.command
        flags += ["--role", options["Role"], "--connector", options["Connector"], "--revision", options["Revision"]]
        flags += ["--model", BODY["model"], "--workerless", "--endpoint", self.url, "--drain-delay", "1s"]
        program = [PROGRAM, json.dumps(options | {"Port": self.port})]
        return [binary(), "agent", *flags, "--", *program], self.fleet.env | env

    def served(self):
        return int(get(f"{self.url}/served"))


class Load:
    """Clients that each send one request after another. Leaving the block lets all finish."""

    def __init__(self, ask, clients=4, pause=0.02):
        self.sent, self.failures = [], []
        self._ask, self._pause, self._stop = ask, pause, threading.Event()
        self._pool = ThreadPoolExecutor(clients)
        self._clients = [self._pool.submit(self._send) for _ in range(clients)]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()
        print(f"\nmeasured: {len(self.failures)} of {len(self.sent)} requests failed")

    def _send(self):
        while not self._stop.wait(self._pause):
            self.sent.append(time.monotonic())
            try:
                self._ask(BODY)
            except OSError as error:
                self.failures.append(f"{error} {getattr(error, 'read', bytes)()[:200]}")
