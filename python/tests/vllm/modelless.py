"""vLLM's real engine core, scheduler, connectors and NIXL agent in this process, with a stand-in for the model.

It needs none of vLLM's kernels, so it also runs on the CUDA builds. The stand-in's prefill writes one byte value.
"""

import os
import uuid
from concurrent.futures import Future
from unittest import mock

import shared_cores
import torch
from model import MODEL
from vllm import SamplingParams, envs
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, model_parallel_is_initialized
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.v1.engine import FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

from ports import free_port
from registry_process import eventually

BLOCK = 128
PROMPT = list(range(100, 100 + 2 * BLOCK))


class StandInExecutor(Executor):
    """Answers the calls that an engine core makes to its one worker."""

    fill = 0

    def _init_executor(self):
        config = self.vllm_config
        with set_current_vllm_config(config):
            if not model_parallel_is_initialized():
                init_distributed_environment(1, 0, f"tcp://127.0.0.1:{free_port()}", 0, "gloo")
                initialize_model_parallel(backend="gloo")
            self.layers = {
                name: Attention(9, 64, 1.0, num_kv_heads=3, cache_config=config.cache_config, prefix=name)
                for name in ("layers.0.attn", "layers.1.attn")
            }

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **options):
        return [None]

    def check_health(self):
        pass

    def get_kv_cache_specs(self):  # up to vLLM 0.33
        return [{name: layer.get_kv_cache_spec(self.vllm_config) for name, layer in self.layers.items()}]

    def get_kv_cache_layer_configs(self):
        return [{name: layer.get_kv_cache_config(self.vllm_config) for name, layer in self.layers.items()}]

    def get_supported_kv_cache_layouts(self):
        return [[os.environ.get("VLLM_KV_CACHE_LAYOUT", "LBHNC")]]

    def determine_available_memory(self):
        return [8 << 20]

    def compile_or_warm_up_model(self):
        return []

    def initialize_from_config(self, configs):
        config = self.vllm_config
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(configs[0], torch.device("cpu"), layout)
        with set_current_vllm_config(config), shared_cores.while_creating_a_connector():
            self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, configs[0])
            self.connector.register_kv_caches(self.caches)

    def get_kv_connector_handshake_metadata(self):
        return [{(0, 0): self.connector.get_handshake_metadata()}]

    def execute_model(self, scheduled, non_block=False):
        connector = self.connector
        connector.bind_connector_metadata(scheduled.kv_connector_metadata)
        connector.start_load_kv(None)
        for request in scheduled.scheduled_new_reqs:
            blocks = request.block_ids[0][: len(PROMPT) // BLOCK]
            for cache in self.caches.values():
                if request.num_computed_tokens == 0:
                    cache.view(torch.uint8)[blocks] = self.fill
            self.seen = {int(v) for cache in self.caches.values() for v in cache.view(torch.uint8)[blocks].unique()}
        results = connector.get_transfer_results(scheduled.finished_req_ids)
        ids = list(scheduled.num_scheduled_tokens)
        index = {"req_id_to_index": {id_: i for i, id_ in enumerate(ids)}}  # older releases want it
        output = ModelRunnerOutput(
            req_ids=ids,
            **(index if index.keys() <= ModelRunnerOutput.__dataclass_fields__.keys() else {}),
            sampled_token_ids=[[7] for _ in ids],
            kv_connector_output=KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                invalid_block_ids=connector.get_block_ids_with_load_errors(),
            ),
        )
        connector.clear_connector_metadata()
        done = Future()
        done.set_result(output)
        return done if non_block else output

    def shutdown(self):
        if hasattr(self, "connector"):
            self.connector.shutdown()


class Engine:
    def __init__(self, name, kv_role, *, fill=0, served_as=MODEL, revision=None, layout=None, port=None, **extra):
        self.port = port or free_port()
        transfer = KVTransferConfig(
            kv_connector="NixlConnector",
            kv_role=kv_role,
            kv_buffer_device="cpu",
            engine_id=extra.pop("engine_id", name),
            enable_permute_local_kv=extra.pop("permute", False),
            kv_connector_extra_config={"kvregistry": {"name": name}, **extra},
        )
        # An engine core freezes vLLM's view of the environment, and each engine here needs its own port.
        envs.disable_envs_cache()
        variables = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.port)} | (
            {"VLLM_KV_CACHE_LAYOUT": layout} if layout else {}
        )
        with mock.patch.dict(os.environ, variables):
            config = EngineArgs(
                model=MODEL,
                served_model_name=served_as,
                max_model_len=512,
                block_size=BLOCK,
                enforce_eager=True,
                enable_prefix_caching=False,
                kv_transfer_config=transfer,
            ).create_engine_config()
            config.model_config.revision = revision
            self.core = EngineCore(config, StandInExecutor, False)
        self.executor = self.core.model_executor
        self.executor.fill = fill
        self.connector = self.core.scheduler.get_kv_connector()
        self.worker = self.executor.connector.connector_worker
        self.closed = False

    @property
    def engine_id(self):
        """The id that peers are told."""
        return self.connector.connector_scheduler.engine_id

    def submit(self, params):
        sampling = SamplingParams(max_tokens=1, temperature=0, extra_args={"kv_transfer_params": dict(params)})
        self.core.scheduler.add_request(Request(uuid.uuid4().hex, list(PROMPT), sampling, None))

    def step(self):
        """Runs one step, and returns the output of the request that it finished, if any."""
        outputs, _ = self.core.step()
        return next((o for batch in (outputs or {}).values() for o in batch.outputs if o.finished), None)

    def prefill(self):
        """Returns the kv_transfer_params for a decode engine."""
        self.submit({"do_remote_decode": True})
        return eventually(self.step).kv_transfer_params

    def decode(self, params):
        self.submit(params)
        return self.outcome()

    def outcome(self):
        """Returns the byte values in the KV that the request was decoded with, or "error"."""
        return "error" if eventually(self.step).finish_reason == FinishReason.ERROR else self.executor.seen

    def peers(self):
        return set(self.worker._remote_agents)

    def close(self):
        if not self.closed:
            self.closed = True
            self.executor.shutdown()
            self.connector.shutdown()
