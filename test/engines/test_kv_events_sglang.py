"""The real llm-d and Dynamo's real indexer, before plain servers of real SGLang."""

import pytest
from kv_events import CacheAware, Scenarios
from model import MODEL
from sglang_recipe import SGLang


class TestSGLang(Scenarios):
    engines, prompts_each = 2, 2

    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        with CacheAware(tmp_path_factory.mktemp("kv-events-sglang")) as fleet:
            fleet.recipe = SGLang(fleet)
            yield fleet.start(MODEL, "sglang")

    def launch(self, fleet):
        return fleet.recipe.launch(None, flags=["--enable-metrics"])

    def served(self, engine):
        return engine.log().count('"POST /v1/completions HTTP/1.1" 200')
