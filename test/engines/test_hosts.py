"""Several hosts with stand-in engines, which speak SGLang's protocol and move no KV."""

import json

import pytest
from hosts import PORT, Engine, Scenarios, Site
from stand_in import BODY, PROGRAM

from registry_process import binary


class TestStandIns(Scenarios):
    body, answer = BODY, "decode"

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        with Site(tmp_path_factory.mktemp("hosts")) as site:
            site.start()
            site.prefill = cls.start(site, site.host("gpu-1", 11, "near"), "prefill")
            site.spare = cls.start(site, site.host("gpu-2", 12, "near"), "prefill")
            site.decoders = [cls.start(site, site.host("gpu-3", 13, "far"), "decode")]
            yield site

    @staticmethod
    def start(site, host, role, flags=(), nodes=()):
        options = {"Role": role, "Connector": "sglang", "Host": "0.0.0.0", "RankHost": host.fabric, "Port": PORT}
        spec = ["--role", role, "--model", BODY["model"], "--connector", "sglang"]
        spec += ["--endpoint", f"http://{host.front}:{PORT}"]
        if role == "prefill":
            options["BootstrapPort"] = 8998
            spec += ["--mirror", "sglang", "--bootstrap", f"{host.front}:8998"]
        else:
            spec.append("--workerless")
        command = [*spec, "--", PROGRAM, json.dumps(options)]
        if host in nodes[1:]:
            command = ["--node-rank", nodes.index(host), "--", "sleep", "3600"]
        return Engine(site, host, host.run("agent", [binary(), "agent", *flags, *command], site.env("worker")), {})
