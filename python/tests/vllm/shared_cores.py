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


def install(directory: Path) -> None:
    """Makes this file a plug-in of a vLLM that has the directory on its PYTHONPATH."""
    from installation import declare_distribution  # The engines, which import a copy of this file, lack it.

    declare_distribution(directory, "shared_cores", "0", {"vllm.general_plugins": {"cores": "shared_cores:register"}})
    shutil.copy(__file__, directory)
