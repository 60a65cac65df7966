"""The real llm-d and Dynamo's real indexer, before stand-in engines that publish KV events."""

import pytest
from kv_events import CacheAware, Scenarios
from serving import get


class TestStandIns(Scenarios):
    engines, prompts_each = 4, 10

    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        with CacheAware(tmp_path_factory.mktemp("kv-events")) as fleet:
            yield fleet.start("org/stand-in")

    def launch(self, fleet):
        return fleet.stand_in, {}

    def served(self, engine):
        return int(get(f"{engine.url}/metrics").split()[-1])
