"""The real llm-d and Envoy before real vLLM, with NIXL over TCP and the plug-in."""

import re

import pytest
import test_vllm
from llmd import LlmD, Scenarios
from serving import get, question

from ports import free_port


class TestVllm(Scenarios):
    requests, body, answer = 4, question("tiger"), "tiger"

    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        with LlmD(tmp_path_factory.mktemp("llm-d-vllm")) as fleet:
            test_vllm.alias_distribution(fleet.directory)
            yield fleet.start()

    def start(self, fleet, name):
        port, role = free_port(), {"p": "prefill", "d": "decode"}[name[0]]
        command, env = test_vllm.Vllm(fleet).launch(role)
        env["KVREGISTRY_REVISION"] = name[1]
        if role == "decode":
            env["KVREGISTRY_LABEL"] = fleet.sidecar_for(port)
        return fleet.engine(name, command, env, port)

    def served(self, engine):
        counts = re.findall(r"^vllm:request_success_total{.*} (\S+)$", get(f"{engine.url}/metrics"), re.MULTILINE)
        return round(sum(map(float, counts)))

    def shares(self, fleet, requests=None, headers=None):
        """Also requires that each decoder's prompts came to it as KV."""
        decoders = {name: engine for name, engine in fleet.engines.items() if name[0] == "d"}
        before = {name: test_vllm.transferred_tokens(engine) for name, engine in decoders.items()}
        got = super().shares(fleet, requests, headers)
        for name in got.keys() & decoders:
            assert test_vllm.transferred_tokens(decoders[name]) - before[name] >= 200 * got[name]
        return got
