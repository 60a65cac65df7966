"""The ranks of vllm-ascend's connectors, with stand-ins for the NPU."""

import dataclasses
import time
from unittest import mock

import ascend_scheduler
import npu
import torch
from ranks import Rank
from shapes import BLOCKS, HEAD_SIZE, HEADS, MOVED
from vllm.distributed import get_tp_group

npu.install()

from vllm_ascend import logger as ascend_logger  # noqa: E402
from vllm_ascend.ascend_config import init_ascend_config  # noqa: E402
from vllm_ascend.core.kv_cache_compat import bridge_attention_layout  # noqa: E402
from vllm_ascend.distributed import kv_transfer as ascend_plugin  # noqa: E402
from vllm_ascend.distributed import parallel_state as ascend_groups  # noqa: E402
from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_connector as ascend  # noqa: E402
from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_layerwise_connector as layerwise  # noqa: E402
from vllm_ascend.worker.sentinel import mooncake_recovery  # noqa: E402


class OnAscend(Rank):
    def _load_plugins(self):
        # vLLM loads plug-ins in no set order. Prefills take one here, and decodes the other.
        loads = [super()._load_plugins, ascend_plugin.register_connector]
        for load in loads if self.shape.role == "prefill" else reversed(loads):
            load()

    def _count_side_channel_queries(self):
        stock = self.module.ensure_zmq_send

        def counted(socket, data, *args):
            self.side_channel_queries += ascend.GET_META_MSG in data
            stock(socket, data, *args)

        self.module.ensure_zmq_send = counted
        # The stock start-up looks at its thread only every 3 s.
        self.module.time = mock.Mock(wraps=time, sleep=lambda seconds: time.sleep(min(seconds, 0.1)))

    def _adapt(self, layer_config):
        return dataclasses.replace(layer_config, spec=bridge_attention_layout(layer_config))

    def _allocate(self, cache_config):
        init_ascend_config(self.config)
        ascend.enable_custom_op = lambda: False
        size = (BLOCKS, self.shape.block_size, HEADS // self.shape.tp, HEAD_SIZE)
        names = cache_config.kv_cache_groups[0].layer_names
        return {name: tuple(torch.zeros(size, dtype=torch.bfloat16) for _ in "kv") for name in names}

    def _views(self):
        return [[part.view(torch.int16) for part in cache] for cache in self.caches.values()]


class Ascend(OnAscend):
    registered_as = "MooncakeConnectorV1"
    module, Metadata = ascend, ascend.MooncakeConnectorMetadata
    moves_bytes = (ascend.KVCacheRecvingThread, "_transfer_kv_cache_all_groups")
    hook = (ascend.KVCacheRecvingThread, "_handle_request")

    def send(self, request, peer):
        metadata = self.Metadata()
        metadata.reqs_in_batch, metadata.requests_to_send = {request}, {request: time.time()}
        self._step(metadata)

    def receive(self, request, peer):
        metadata = self.Metadata()
        params = {
            "remote_block_ids": (MOVED,),
            "remote_engine_id": peer.engine_id,
            "remote_request_id": request,
            "remote_host": "127.0.0.1",
            "remote_port": peer.port,
            "remote_ptp_size": peer.tp,
            "num_prompt_blocks": len(MOVED),
            "remote_block_size": peer.block_size,
        }
        metadata.reqs_in_batch = {request}
        metadata.add_new_req(request, (MOVED,), len(MOVED) * self.shape.block_size, params)
        self._step(metadata)

    def take_leg(self, request, body):
        """Runs a router's leg through the scheduler's side too, and returns the reply's kv_transfer_params."""
        metadata, params = ascend_scheduler.schedule(self.config, self.worker.kv_cache_config, request, body)
        self._step(metadata)
        return params

    def recover(self):
        """Rebuilds the transfer engine as vllm-ascend does after a device fault, and returns its new port."""
        regions = mooncake_recovery.release_kv_transfer_resources([self.worker], 10)
        mooncake_recovery.restore_kv_transfer_resources(None, [self.worker], regions)
        return self.worker.te_rpc_port

    def addresses(self):
        return [address for layer in self.worker.kv_caches_base_addr for address in layer]

    def peers(self):
        thread = self.worker.kv_recv_thread
        maps = [value for name, value in vars(thread).items() if isinstance(value, ascend.SizedDict)]
        return len({engine_id for by_id in maps for engine_id in by_id} - {self.shape.engine_id})


class Layerwise(OnAscend):
    registered_as = "MooncakeLayerwiseConnector"
    module, Metadata = layerwise, layerwise.MooncakeLayerwiseConnectorMetadata
    moves_bytes = (layerwise.KVCacheSendingLayerThread, "_transfer_kv_cache")
    hook = (layerwise.MooncakeLayerwiseConnectorWorker, "update_decoder_info")

    def _allocate(self, cache_config):
        # With one decode rank, all of a prefill's ranks exchange heads.
        ascend_groups._P_TP = get_tp_group()
        layerwise.torch = mock.Mock(wraps=torch, device=lambda name: torch.device("cpu"), int32=torch.int32)
        return super()._allocate(cache_config)

    def send(self, request, peer):
        metadata, tokens = self.Metadata(), len(MOVED) * self.shape.block_size
        params = {
            "remote_block_ids": [list(MOVED)],
            "remote_block_size": [peer.block_size],
            "remote_engine_id": peer.engine_id,
            "remote_host": "127.0.0.1",
            "remote_port": peer.port,
            "remote_tp_size": peer.tp,
            "remote_pcp_size": 1,
            "remote_dcp_size": 1,
        }
        metadata.add_new_req(
            request, [list(MOVED)], params, chunk_finish=True, prompt_len=tokens, local_computed_tokens=tokens
        )
        self._step(metadata)
        for name, cache in self.caches.items():
            self.connector.save_kv_layer(name, cache, None)

    def receive(self, request, peer):
        metadata = self.Metadata()
        metadata.add_new_req(request, [list(MOVED)], {})
        self._step(metadata)

    def addresses(self):
        return [address for layer in self.worker.layer_metadata.values() for address in layer.kv_caches_base_addr]

    def peers(self):
        return len({*self.worker.remote_te_port, *self.worker.remote_layer_metadata})


RANKS = {"ascend": Ascend, "ascend-layerwise": Layerwise}

# vllm-ascend's configuration would set the level of each of vLLM's hundreds of loggers.
ascend_logger.apply_ascend_log_level = lambda *args, **options: None
