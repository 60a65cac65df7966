"""The cases for vllm-ascend's connectors."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from upstream import Case, Side, Sources, Upstream, each_rank, model

FOLDER = "vllm_ascend/distributed/kv_transfer/"


def handshakes(up: Upstream) -> Iterator[dict[str, Any]]:
    for name in ("mooncake_connector", "mooncake_layerwise_connector", "mooncake_hybrid_connector"):
        yield {"handshake": name, "names": up.fields(f"{FOLDER}kv_p2p/{name}.py", "MooncakeAgentMetadata")}


def grid(pcp_in_dcp: bool = False) -> Iterator[tuple[int, Side, Side]]:
    sizes = (1, 2, 4, 8)
    for heads, tp, to, pcp, dcp, to_dcp in itertools.product((0, 2, 8), sizes, sizes, (1, 2), sizes, sizes):
        sides = ((tp, pcp if pcp_in_dcp else 1, dcp), (to, 1, to_dcp))
        can_start = all(max(1, t // max(heads, 1)) * c % d == 0 for t, c, d in sides)
        if can_start and tp >= to:
            yield heads, Side(tp, pcp, dcp), Side(to, 1, to_dcp)
            if heads == 0 and tp == 8 and to == 4:
                yield heads, Side(tp, pcp, dcp), Side(to, 1, to_dcp, block=32)


class MappedError(Exception):
    """Ends Ascend's function once it has mapped ports and turns to blocks."""


class UntilBlocks(SimpleNamespace):
    @property
    def num_external_tokens(self) -> int:
        if self.mapped():
            raise MappedError
        return 1


def ascend(up: Upstream) -> Iterator[Case]:
    path = FOLDER + "kv_p2p/mooncake_connector.py"
    pcp_replicas = up.release >= (0, 35)
    up.load(path, "string_to_int64_hash")
    if pcp_replicas:
        up.load(path, "transfer_groups_need_independent_block_ids", "is_dcp_replicated_attention_group")
    worker_class = up.methods(path, "MooncakeConnectorWorker")

    def sources(heads: int, p: Side, c: Side, rank: int) -> list[int]:
        worker = worker_class(
            tp_size=c.tp,
            tp_rank=rank,
            pcp_size=1,
            pcp_rank=0,
            dcp_size=c.dcp,
            dcp_rank=rank % c.dcp,
            block_size=c.block,
            use_mla=not heads,
            use_sparse=False,
            num_key_value_heads=heads,
            _is_hma_required=False,
            _prefill_tp_size=0,
            _prefill_pp_size=1,
            _decode_tp_size=c.tp,
            side_channel_port=0,
            handshake_port=rank,
            local_remote_block_port_mapping={},
            remote_port_send_num={},
            kv_group2layeridx={},
            block_size_scale=[],
            vllm_config=SimpleNamespace(
                model_config=SimpleNamespace(is_deepseek_mla=not heads), kv_transfer_config=SimpleNamespace(kv_port=0)
            ),
        )
        if pcp_replicas and p.dcp == 1 and c.dcp > 1:  # Only this path asks for the kind of cache.
            kind = "FullAttentionSpec" if heads else "MLAAttentionSpec"
            worker.kv_group2layeridx = {0: ({"kv_cache_spec_type": kind}, [])}
        meta = UntilBlocks(
            mapped=lambda: worker.local_remote_block_port_mapping,
            local_full_block_ids=[],
            remote_ptp_size=p.tp,
            remote_pcp_size=p.pcp,
            remote_dcp_size=p.dcp,
            remote_block_size=p.block,
            remote_port=0,
            remote_host="p",
            remote_engine_id="p",
            remote_multi_nodes_meta_mapping={},
            local_block_ids=[[]],
            remote_block_ids=[[]],
        )
        try:
            ports = [worker._get_kv_split_metadata(f"request-{i}", meta)[0][0] for i in range(200)]
        except MappedError:
            ports = worker.local_remote_block_port_mapping["p"]
        assert any(ports), "the rank gets no KV"
        return sorted({port % p.tp * p.pcp + port // p.tp for port in itertools.chain(*ports)})

    for heads, p, c in grid(pcp_in_dcp=pcp_replicas):
        yield f"ascend {model(heads)}", str(p), str(c), partial(each_rank, c, partial(sources, heads, p, c))


def layerwise(up: Upstream) -> Iterator[Case]:
    up.load(
        FOLDER + "utils/utils.py",
        "parallel_info",
        "get_cp_group",
        "context_parallel_parameters_check",
        "get_transfer_mappings",
        "get_tp_rank_head_mapping",
        "get_head_group_mapping",
        "get_local_remote_block_port_mappings",
    )
    worker_class = up.methods(FOLDER + "kv_p2p/mooncake_layerwise_connector.py", "MooncakeLayerwiseConnectorWorker")

    def sources(heads: int, p: Side, c: Side) -> Sources:
        found: list[set[int]] = [set() for _ in range(c.tp)]
        for tp, pcp, index in itertools.product(range(p.tp), range(p.pcp), range(8)):
            worker = worker_class(
                tp_size=p.tp,
                tp_rank=tp,
                pcp_size=p.pcp,
                pcp_rank=pcp,
                dcp_size=p.dcp,
                dcp_rank=tp % p.dcp,
                block_size=[p.block],
                use_mla=not heads,
                total_num_kv_heads=heads or 1,
                pd_head_ratio=1,
                num_kv_cache_groups=1,
                kv_cache_specs=[None],
            )
            tokens = 32 * p.block
            meta = SimpleNamespace(
                remote_tp_size=c.tp,
                remote_pcp_size=1,
                remote_dcp_size=c.dcp,
                remote_block_size=[c.block],
                remote_host="d",
                remote_port=0,
                remote_cache_tokens=0,
                local_transed_tokens=0,
                local_computed_tokens=tokens,
                prompt_len=tokens,
                chunk_finish=True,
                local_block_ids=[range(32)],
                remote_block_ids=[range(32)],
            )
            worker._align_remote_block_ids(meta)
            for _, port in worker._get_kv_split_metadata(meta, index, "request", 0):
                found[port].add(tp * p.pcp + pcp)
        return [sorted(ranks) for ranks in found]

    up.names["MambaSpec"] = type("MambaSpec", (), {})
    for heads, p, c in grid():
        yield f"ascend-layerwise {model(heads)}", str(p), str(c), partial(sources, heads, p, c)


def hybrid(up: Upstream) -> Iterator[Case]:
    if up.release < (0, 35):
        return
    path = FOLDER + "kv_p2p/mooncake_hybrid_connector.py"
    up.load(path, "string_to_int64_hash")
    worker_class = up.methods(path, "MooncakeConnectorWorker")

    def sources(heads: int, mamba: bool, p: Side, c: Side, rank: int) -> list[int]:
        ports = set()
        worker = worker_class(
            tp_size=c.tp,
            tp_rank=rank,
            use_mamba=mamba,
            use_sparse=False,
            num_key_value_heads=heads or 1,
            _prefill_tp_size=p.tp,
            _prefill_pp_size=1,
            _decode_tp_size=c.tp,
            kv_send_thread=None,
            kv_recv_thread=SimpleNamespace(add_request=lambda **read: ports.add(read["remote_handshake_port"])),
            vllm_config=SimpleNamespace(model_config=SimpleNamespace(is_deepseek_mla=not heads)),
        )
        # Upstream's constructor stores this count for the configured size, and the method computes it for any other.
        other = worker_class(**vars(worker) | {"_prefill_tp_size": 0})
        worker.tp_num_need_pulls = other._get_tp_num_need_pulls(p.tp)
        requests = {
            f"request-{i}": SimpleNamespace(
                remote_request_id=f"request-{i}",
                remote_ptp_size=p.tp,
                remote_pcp_size=p.pcp,
                remote_port=0,
                remote_host="p",
                remote_engine_id="p",
                remote_multi_nodes_meta_mapping={},
                local_block_ids=[[]],
                remote_block_ids=[[]],
            )
            for i in range(200)
        }
        worker.start_load_kv(SimpleNamespace(requests=requests, reqs_in_batch=()))
        return sorted(port % p.tp * p.pcp + port // p.tp for port in ports)

    for (heads, p, c), mamba in itertools.product(grid(), (False, True)):
        if p.dcp == c.dcp == 1 and p.block == c.block:
            shared = f"ascend-hybrid {model(heads)}" + " hybrid" * mamba
            yield shared, str(p), str(c), partial(each_rank, c, partial(sources, heads, mamba, p, c))
