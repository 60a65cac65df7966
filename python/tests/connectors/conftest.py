import os
from pathlib import Path

import pytest
from engines import Fleet

# The fork server inherits these.
os.environ.update(
    PYTHONPATH=str(Path(__file__).parent),
    VLLM_TARGET_DEVICE="cpu",
    VLLM_PLUGINS="kvregistry",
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


@pytest.fixture(params=["mooncake", "ascend", "ascend-layerwise"])
def connector(request):
    return request.param


@pytest.fixture
def fleet(connector, tmp_path, env):
    with Fleet(connector, tmp_path, env) as fleet:
        yield fleet
