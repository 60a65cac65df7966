import os
from pathlib import Path

import pytest
from engines import CONNECTORS, Fleet

from registry_process import SOURCE

# The fork server inherits these.
os.environ.update(
    PYTHONPATH=f"{Path(__file__).parent}:{Path(__file__).parents[1]}:{SOURCE}",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_PLUGINS="",
    CUDA_VISIBLE_DEVICES="",
    HF_HUB_OFFLINE="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    MC_FORCE_TCP="1",
    MC_TCP_BIND_ADDRESS="127.0.0.1",
    MC_TRANSFER_TIMEOUT="5",
)


def pytest_collection_modifyitems(items):
    """Keeps the tests of the connectors that this environment has."""
    items[:] = [item for item in items if item.callspec.params["connector"] in CONNECTORS]


@pytest.fixture(params=["mooncake", "ascend", "ascend-layerwise"])
def connector(request):
    return request.param


@pytest.fixture
def fleet(connector, tmp_path, env):
    with Fleet(connector, tmp_path, env) as fleet:
        yield fleet
