"""The ranks of vLLM's MooncakeConnector."""

import torch
from ranks import Rank
from shapes import MOVED
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as mooncake
from vllm.v1.worker.utils import allocate_kv_cache


class Mooncake(Rank):
    registered_as = "MooncakeConnector"
    Metadata = mooncake.MooncakeConnectorMetadata
    moves_bytes = (mooncake.MooncakeConnectorWorker, "_send_blocks")
    hook = (mooncake.MooncakeConnectorWorker, "handle_new_engine_id")

    def _count_side_channel_queries(self):
        stock = mooncake.MooncakeConnectorWorker._connect_to_prefiller_bootstrap

        async def counted(worker, remote_bootstrap_addr):
            self.side_channel_queries += 1
            await stock(worker, remote_bootstrap_addr)

        mooncake.MooncakeConnectorWorker._connect_to_prefiller_bootstrap = counted

    def _allocate(self, cache_config):
        torch.accelerator.current_device_index = lambda: 0
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        return allocate_kv_cache(cache_config, torch.device("cpu"), layout)

    def _views(self):
        return [cache.view(torch.int16).transpose(1, 2).chunk(2, dim=3) for cache in self.caches.values()]

    def send(self, request, peer):
        for blocks in ([], [MOVED]):
            metadata = self.Metadata()
            metadata.add_new_req(request, blocks, {"transfer_id": request}, load_remote_cache=False)
            self._step(metadata)

    def receive(self, request, peer):
        metadata = self.Metadata()
        params = {
            "transfer_id": request,
            "remote_engine_id": peer.engine_id,
            "remote_bootstrap_addr": f"http://127.0.0.1:{peer.port}",
        }
        metadata.add_new_req(request, [MOVED], params)
        self._step(metadata)

    def is_called(self, request):
        return request in self.worker.reqs_need_send

    def addresses(self):
        return self.worker.kv_caches_base_addr

    def peers(self):
        """Returns how many peers the rank keeps anything of."""
        if self.shape.role == "decode":
            return len({*self.worker._remote_agents, *self.worker._tp_size} - {self.shape.engine_id})
        return len({key[:2] for key in [*self.worker._layout_by_peer, *self.worker._prepared_transfer_regions]})


RANKS = {"mooncake": Mooncake}
