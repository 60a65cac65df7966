"""SGLang on a CPU, with Mooncake over TCP, behind sglang-router."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet import Fleet, Server
from model import MODEL
from serving import complete
from whole_stack import Recipe

from installation import declare_distribution, installed
from ports import free_port
from registry_process import ROOT

PYTHON = Path(os.environ["KVREGISTRY_TEST_ENGINE"]) / "bin" / "python"
ROUTER = "sglang-router", ["python", "-m", "sglang_router.launch_router", "--pd-disaggregation"]
PAGE_SIZE = 32
_BOOTSTRAP_FLAG = "--disaggregation-bootstrap-port"
_CPU_ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
    # With these, several ranks start on one NUMA node and talk through Gloo.
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "SGLANG_NCCL_SO_PATH": "none",
}
_CPU_FLAGS = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    *("--grammar-backend", "none", "--disable-overlap-schedule", "--sleep-on-idle"),
    *("--max-total-tokens", "2048", "--context-length", "1024", "--max-running-requests", "4"),
    # float32 keeps near ties from falling differently in another batch.
    *("--dtype", "float32"),
]


class SGLang(Recipe):
    def __init__(self, fleet: Fleet) -> None:
        directory = self._directory = fleet.directory
        plugins = {"probe": "sglang_probe:register", "failing_steps": "sglang_failing_steps:register"}
        declare_distribution(directory, "probe", "0", {"sglang.srt.plugins": plugins})
        path = f"{Path(__file__).parent / 'stand_ins'}:{installed(directory)}:{ROOT / 'python' / 'tests'}"
        self._env = _CPU_ENV | {"PYTHONPATH": path, "SGLANG_PLUGINS": "probe,kvregistry"}
        self._numbers = itertools.count(1)

    def launch(self, role, mismatched=False, flags=()):
        command = [PYTHON, "-m", "sglang.launch_server", "--model-path", MODEL, *_CPU_FLAGS, *flags]
        command += ["--page-size", str(2 * PAGE_SIZE if mismatched else PAGE_SIZE)]
        if role:
            command += ["--disaggregation-mode", role, _BOOTSTRAP_FLAG, str(free_port())]
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        return command, self._env | {"PROBE_PATH": str(self._directory / f"probe-{next(self._numbers)}")}

    def leg(self, prefill: Server, body: dict) -> dict:
        """Returns the body that both engines get for a new transfer from this prefill."""
        port = int(prefill.command[prefill.command.index(_BOOTSTRAP_FLAG) + 1])
        return body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": next(self._numbers)}

    def ask(self, prefill, decode, body, prefill_dp=0):
        leg = self.leg(prefill, body)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(complete, prefill.url, leg | {"routed_dp_rank": prefill_dp})
            text = complete(decode.url, leg | {"disagg_prefill_dp_rank": prefill_dp})
            first.result()
        return text

    def warm_up(self, prefill, body):
        # SGLang's own warm-up names this host, which means "transfer nothing" and is never dialled.
        complete(prefill.url, self.leg(prefill, body) | {"bootstrap_host": "2.2.2.2"})

    def is_connected(self, prefill, decode):
        published = {w.ports["zmq"] for w in prefill.fleet.client.lookup(prefill.summary().name).workers}
        prefills, decoders = ranks(prefill), ranks(decode)
        ports = {rank["port"] for rank in decoders}
        return (
            {rank["port"] for rank in prefills} == published
            and all(ports & set(rank["decoders"]) for rank in prefills)
            and all(published & set(rank["prefills"]) for rank in decoders)
        )


def ranks(engine: Server) -> list[dict]:
    """Returns what sglang_probe has last written for each rank."""
    path = Path(engine.env["PROBE_PATH"])
    return [json.loads(file.read_text()) for file in sorted(path.parent.glob(f"{path.name}-*.json"))]
