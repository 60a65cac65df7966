import os
import signal
import sys

import pytest

# vLLM and UCX read these when they are imported, here and in the servers that the tests start.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    HF_HUB_OFFLINE="1",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    UCX_TLS="tcp,self",
    UCX_NET_DEVICES="lo",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

# The servers have process groups of their own, so only the fixtures' teardown ends them.
signal.signal(signal.SIGTERM, signal.default_int_handler)

STATUS = pytest.StashKey[int]()


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    # NIXL 1.5.1 crashes in its exit handlers where the system has a libnl beside the one in its wheel.
    status = config.stash.get(STATUS, None)
    if "nixl" in sys.modules and status is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def pytest_sessionfinish(session, exitstatus):
    session.config.stash[STATUS] = int(exitstatus)
