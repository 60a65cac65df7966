"""The real llm-d and Dynamo's real indexer, before plain servers of real vLLM."""

import re

import pytest
import test_vllm
from kv_events import CacheAware, Scenarios
from model import MODEL
from serving import get


class TestVllm(Scenarios):
    engines, prompts_each = 2, 2

    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        with CacheAware(tmp_path_factory.mktemp("kv-events-vllm")) as fleet:
            test_vllm.alias_distribution(fleet.directory)
            yield fleet.start(MODEL)

    def launch(self, fleet):
        return test_vllm.launch(fleet, None)

    def served(self, engine):
        counts = re.findall(r"^vllm:request_success_total{.*} (\S+)$", get(f"{engine.url}/metrics"), re.MULTILINE)
        return round(sum(map(float, counts)))
