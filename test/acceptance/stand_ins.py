"""Registrations that stand in for engines, made over the registry's own HTTP API."""

import itertools
import json
import subprocess
import urllib.error
import urllib.request
import uuid

from registry_process import WAIT_TIMEOUT, binary, clean_environment

# Engines on one host need ports of their own, or they are flagged for claiming the same.
_ports = itertools.cycle(range(5600, 65536))


def make_token(file, name: str, role: str, namespace: str = "*") -> str:
    command = [binary(), "token", "--file", file, "--name", name, "--role", role, "--namespace", namespace]
    return subprocess.check_output(command, text=True, env=clean_environment()).strip()


def registration(role="prefill", *, model="qwen3-8b", revision="b968826", host="192.0.2.10", absent=(), **fields):
    """A new boot with every rank but those whose indexes are in absent. Sizes may be given by name."""
    sizes = {axis: fields.pop(axis, 1) for axis in ("dp", "pp", "tp")}
    boot_id = str(uuid.uuid4())
    ranks = [
        {"dp": dp, "pp": pp, "tp": tp}
        for dp in range(sizes["dp"])
        for pp in range(sizes["pp"])
        for tp in range(sizes["tp"])
    ]
    workers = [
        {
            "rank": rank,
            "host": host,
            "ports": {"side_channel": next(_ports)},
            "engine_id": f"{boot_id[:8]}-dp{rank['dp']}",
        }
        for i, rank in enumerate(ranks)
        if i not in absent
    ]
    return {
        "boot_id": boot_id,
        "lease": str(uuid.uuid4()),
        "ttl_seconds": 300,
        "role": role,
        "model": {"name": model, "revision": revision, "layers": 36, "kv_heads": 8},
        "parallel": sizes,
        "workers": workers,
    } | fields


class Namespace:
    def __init__(self, url: str, name: str = "default", token: str = "") -> None:
        self.url, self.name, self.token = url, name, token
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, method: str, path: str, body=None):
        request = urllib.request.Request(
            f"{self.url}/v1/namespaces/{self.name}{path}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {self.token}"} if self.token else {},
        )
        try:
            with self._opener.open(request, timeout=WAIT_TIMEOUT) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from error

    def put(self, name: str, body):
        self.call("PUT", f"/engines/{name}", body)
        return body

    def boot(self, name: str, role="prefill", **fields):
        return self.put(name, registration(role, **fields))

    def release(self, body, reason: str = "stopped") -> None:
        self.call("DELETE", f"/leases/{body['lease']}?reason={reason}")

    def get(self, name: str):
        return self.call("GET", f"/engines/{name}")
