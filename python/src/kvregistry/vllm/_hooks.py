"""The parts of vLLM that the connector relies on, most of them private."""

import contextlib
from collections.abc import Iterator

from ..plugins.hooks import Hooks, HooksDiffer

TESTED = ("0.32", "0.33", "0.34", "0.35")

CONNECTOR = Hooks(methods={"set_xfer_handshake_metadata_pp_aware": ("metadata",), "shutdown": ()})
SCHEDULER = Hooks(attributes=("engine_id", "side_channel_host", "side_channel_port"))
WORKER = Hooks(
    methods={
        "start_load_kv": (),
        "get_transfer_results": (),
        "shutdown": (),
        "_nixl_handshake": ("host", "port", "remote_tp_size", "expected_engine_id"),
        "_read_blocks_for_req": ("req_id", "meta"),
        "_cleanup_remote_engine": ("engine_id", "log_eviction"),
    },
    attributes=(
        "_remote_agents",
        "_handshake_futures",
        "_handshake_lock",
        "_recving_metadata",
        "_failed_recv_reqs",
        "device_id",
        "use_host_buffer",
    ),
)
REQUEST = Hooks(attributes=("remote",))
REMOTE = Hooks(attributes=("engine_id",))
PAYLOAD = Hooks(attributes=("compatibility_hash", "agent_metadata_bytes"))
AGENT_METADATA = Hooks(
    attributes=("engine_id", "kv_caches_base_addr", "block_lens", "block_size", "kv_cache_layout", "attn_backend_name")
)


class UnsupportedVllm(RuntimeError):
    """The installed vLLM lacks something that the connector relies on."""

    def __init__(self, version: str, problem: str) -> None:
        super().__init__(
            f"kvregistry.vllm does not fit vLLM {version}: {problem}. It was tested with vLLM {TESTED[0]} to "
            f"{TESTED[-1]}. Install one of those, or remove kv_connector_module_path to run the stock NixlConnector."
        )


@contextlib.contextmanager
def reading(version: str) -> Iterator[None]:
    """Wraps start-up code that reads vLLM's configuration, where an absent field means a vLLM that does not fit."""
    try:
        yield
    except (AttributeError, HooksDiffer) as error:
        raise UnsupportedVllm(version, str(error)) from error


def is_tested(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in TESTED
