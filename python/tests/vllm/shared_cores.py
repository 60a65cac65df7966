"""Lets many engines share a few cores. It changes only how threads are scheduled, for stock engines and ours alike.

On a CPU, vLLM's NIXL worker pins its process to the last core, and NIXL's progress thread spins there without a pause.
Five engines would then compute on a sixth of one core.
"""

import contextlib
import shutil
import sys
from pathlib import Path
from unittest import mock

_IDLE_MICROSECONDS = 100_000  # The thread still wakes at once when there is work.


@contextlib.contextmanager
def while_creating_a_connector():
    import nixl._api

    bindings = sys.modules[nixl._api.nixl_agent.__module__].nixlBind
    stock = bindings.nixlAgent

    def agent(name, config):
        config.pthrDelay = _IDLE_MICROSECONDS
        return stock(name, config)

    with mock.patch("os.sched_setaffinity"), mock.patch.object(bindings, "nixlAgent", agent):
        yield


def register():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    stock = KVConnectorFactory.create_connector
    KVConnectorFactory.create_connector = staticmethod(while_creating_a_connector()(stock))


def installed(directory: Path) -> str:
    """Returns a PYTHONPATH with which this file is a plug-in of vLLM."""
    info = directory / "shared_cores-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shared_cores\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nshared_cores = shared_cores:register\n")
    shutil.copy(__file__, directory)
    return str(directory)
