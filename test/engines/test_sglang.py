"""The whole stack with SGLang."""

import pytest
from fleet import Fleet
from sglang_recipe import ROUTER, SGLang
from whole_stack import Scenarios, Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("sglang")) as fleet:
        fleet.start(*ROUTER)
        with Stack(SGLang(fleet), fleet) as stack:
            yield stack


class TestWholeStack(Scenarios):
    pass
