"""Record what upstream's own functions answer for a grid of layouts.

Usage: record.py WHEELS [--newer] > VECTORS

WHEELS is a folder with the wheels of vllm, vllm-ascend and sglang. Their
functions are run unchanged, on stand-ins for the objects around them.
--newer is for the versions of newer_vectors.jsonl, and also needs
flagcx_connector.py in that folder. README.md names the versions.
"""

import __future__

import ast
import collections
import copy
import dataclasses
import enum
import hashlib
import itertools
import json
import logging
import math
import random
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy

# For each consumer worker, the producer workers (tp * pcp_size + pcp) that may send to it.
Sources = list[list[int]]
Case = tuple[str, str, str, Callable[[], Sources | None]]


class Upstream:
    """Definitions lifted out of wheels, whose imports need accelerators."""

    def __init__(self, wheels: Path, newer: bool) -> None:
        self.wheels, self.newer = wheels, newer
        self.names: dict[str, Any] = {
            "__name__": __name__,
            "logger": logging.getLogger(__name__),
            "np": numpy,
            "dataclass": dataclasses.dataclass,
            "defaultdict": collections.defaultdict,
            "Enum": enum.Enum,
            **{m.__name__: m for m in (copy, hashlib, math, random, struct)},
        }

    def tree(self, path: str) -> ast.Module:
        if "/" not in path:
            return ast.parse((self.wheels / path).read_bytes())
        (wheel,) = self.wheels.glob(path.split("/")[0] + "-*.whl")
        with zipfile.ZipFile(wheel) as archive:
            return ast.parse(archive.read(path))

    def run(self, path: str, body: list[ast.stmt]) -> None:
        flags = __future__.annotations.compiler_flag
        exec(compile(ast.Module(body, []), path, "exec", flags), self.names)

    def load(self, path: str, *names: str) -> None:
        body = self.tree(path).body
        self.run(path, [n for n in body if getattr(n, "name", "") in names])

    def methods(self, path: str, owner: str) -> Any:
        """Return the class's plain methods on a class that takes any attributes."""
        (found,) = (n for n in self.tree(path).body if isinstance(n, ast.ClassDef) and n.name == owner)
        functions = [n for n in found.body if isinstance(n, ast.FunctionDef) and n.name[:2] != "__"]
        plain = [n for n in functions if all(ast.unparse(d) == "staticmethod" for d in n.decorator_list)]
        self.run(path, list(plain))
        return type(owner, (SimpleNamespace,), {n.name: self.names[n.name] for n in plain})


@dataclasses.dataclass(frozen=True)
class Side:
    tp: int
    pcp: int = 1
    dcp: int = 1
    block: int = 16
    layout: str = ""

    def __str__(self) -> str:
        return " ".join(f"{k}={v}" for k, v in dataclasses.asdict(self).items() if v not in (1, ""))


def model(heads: int) -> str:
    """Zero heads stand for MLA."""
    return f"heads={heads}" if heads else "mla"


def each_rank(consumer: Side, sources: Callable[[int], list[int]]) -> Sources:
    return [sources(rank) for rank in range(consumer.tp)]


def ascend_grid(pcp_in_dcp: bool = False) -> Iterator[tuple[int, Side, Side]]:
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
    path = "vllm_ascend/distributed/kv_transfer/kv_p2p/mooncake_connector.py"
    up.load(path, "string_to_int64_hash", "transfer_groups_need_independent_block_ids")
    up.load(path, "is_dcp_replicated_attention_group")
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
        if up.newer and p.dcp == 1 and c.dcp > 1:  # Only this path asks for the kind of cache.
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

    name = "ascend +pcp_replicas" if up.newer else "ascend"
    for heads, p, c in ascend_grid(pcp_in_dcp=up.newer):
        yield f"{name} {model(heads)}", str(p), str(c), partial(each_rank, c, partial(sources, heads, p, c))


def ascend_layerwise(up: Upstream) -> Iterator[Case]:
    folder = "vllm_ascend/distributed/kv_transfer/"
    up.load(
        folder + "utils/utils.py",
        "parallel_info",
        "get_cp_group",
        "context_parallel_parameters_check",
        "get_transfer_mappings",
        "get_tp_rank_head_mapping",
        "get_head_group_mapping",
        "get_local_remote_block_port_mappings",
    )
    worker_class = up.methods(folder + "kv_p2p/mooncake_layerwise_connector.py", "MooncakeLayerwiseConnectorWorker")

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
    for heads, p, c in ascend_grid():
        yield f"ascend-layerwise {model(heads)}", str(p), str(c), partial(sources, heads, p, c)


def sglang(up: Upstream) -> Iterator[Case]:
    up.names["LEGACY_WIRE"] = None  # The default argument of a method that is not called.
    manager_class = up.methods("sglang/srt/disaggregation/common/conn.py", "CommonKVManager")
    up.names["logger"].warning_once = up.names["logger"].debug

    def sources(mla: bool, mode: str, p: Side, c: Side, rank: int) -> list[int]:
        info = SimpleNamespace(
            attn_tp_size=p.tp,
            attn_cp_size=p.pcp,
            pp_size=1,
            enable_kv_cache_sharding=mode == "+kv_sharding",
            enable_dsa_cache_layer_split=mode == "+layer_split",
        )
        manager_class(
            is_mla_backend=mla,
            is_hybrid_mla_backend=False,
            attn_tp_size=c.tp,
            attn_cp_size=1,
            attn_cp_rank=0,
            pp_size=1,
            pp_rank=0,
            enable_all_cp_ranks_for_transfer=mode == "+all_cp_ranks",
            kv_args=SimpleNamespace(engine_rank=rank),
        )._resolve_rank_mapping(info)
        real = [info.target_tp_rank] if mla and info.target_tp_rank is not None else info.target_tp_ranks
        return [tp * p.pcp + cp for tp in real for cp in info.target_cp_ranks]

    name = "sglang +kv_sharding_any_model" if up.newer else "sglang"
    modes = ["", "+all_cp_ranks", "+kv_sharding", *["+layer_split"] * up.newer]
    for heads, mode, tp, to, pcp in itertools.product(
        (0, 8), modes, (1, 2, 8), (1, 2, 8), (1, 2, 8) if up.newer else (1, 2)
    ):
        p, c = Side(tp, pcp), Side(to)
        yield (
            f"{name} {model(heads)} {mode}",
            str(p),
            str(c),
            partial(each_rank, c, partial(sources, not heads, mode, p, c)),
        )


def nixl(up: Upstream) -> Iterator[Case]:
    folder = "vllm/distributed/kv_transfer/kv_connector/"
    up.names.update(zip(("_DIM_L", "_DIM_B", "_DIM_H", "_DIM_N", "_DIM_C"), range(5), strict=True))
    up.load("vllm/v1/kv_cache_layout.py", "KVCacheLayout")
    up.load(folder + "utils.py", "EngineTransferInfo", "TransferTopology")
    worker_class = up.methods(folder + "v1/nixl/base_worker.py", "NixlBaseConnectorWorker")

    def validate(heads: int, local: Side, remote: Side, hybrid: bool = False) -> None:
        per_logical, remote_per_logical = 1, 1
        if hybrid:  # Its blocks are made of the attention kernel's, here of 16 tokens.
            per_logical, remote_per_logical = local.block // 16, remote.block // 16
            local, remote = dataclasses.replace(local, block=16), dataclasses.replace(remote, block=16)
        local_len, remote_len = (s.block * max(1, heads // s.tp) for s in (local, remote))
        topology = up.names["TransferTopology"](0, local.tp, local.block, "local", not heads, hybrid, heads or 1, [])
        topology.register_remote_engine(
            "remote", up.names["EngineTransferInfo"](remote.tp, remote_len, remote.block, 1)
        )
        worker = worker_class(
            transfer_topo=topology,
            dcp_size=1,
            use_mla=not heads,
            _has_mamba=hybrid,
            _physical_blocks_per_logical_kv_block=per_logical,
            _dcp_replicated_groups=(),
            _splits_padded_kernel_rows=False,
            vllm_config=SimpleNamespace(cache_config=SimpleNamespace(enable_prefix_caching=False)),
            use_host_buffer=False,
            backend_name="",
            kv_cache_layout=local.layout,
            enable_permute_local_kv=False,
            kv_transfer_config=SimpleNamespace(enable_permute_local_kv=False),
            _head_sharded_draft_regions=(),
            _layer_specs={},
            _transfer_layer_region_indices=(),
            _is_region_replicated=lambda _: False,
            block_len_per_layer=[local_len],
            dst_num_blocks={"remote": 1},
        )
        peer = SimpleNamespace(
            engine_id="remote",
            block_size=remote.block,
            kv_cache_layout=remote.layout,
            physical_blocks_per_logical_kv_block=remote_per_logical,
            attn_backend_name="",
            block_lens=[remote_len],
            block_strides=[remote_len],
            kv_caches_base_addr=[0],
            num_blocks=1,
            region_num_blocks=None,
            region_group_ids=None,
            region_names=None,
            region_mem_types=None,
        )
        worker._validate_remote_agent_handshake(peer, remote.tp)

    formats = [(16, "LBHNC", 16, "LBHNC"), (16, "LBHNC", 32, "LBHNC"), (32, "LBHNC", 16, "LBHNC")]
    formats += [(16, "LBNHC", 16, "LBNHC"), (16, "LBHNC", 16, "LBNHC")]
    for heads, tp, to, (block, layout, to_block, to_layout) in itertools.product(
        (0, 2), (1, 2, 4, 8), (1, 2, 4, 8), formats
    ):
        p, c = Side(tp, block=block, layout=layout), Side(to, block=to_block, layout=to_layout)
        kind = model(heads) + " hybrid=false" * up.newer
        yield f"nixl {kind}", str(p), str(c), partial(validate, heads, c, p)
        yield f"nixl-push {kind}", str(p), str(c), partial(validate, heads, p, c)
    if not up.newer:
        return
    for heads, tp, to, to_block in itertools.product((0, 2), (1, 2, 4, 8), (1, 2, 3, 4), (400, 528)):
        p, c = Side(tp, block=400, layout="LBHNC"), Side(to, block=to_block, layout="LBHNC")
        yield f"nixl {model(heads)} hybrid", str(p), str(c), partial(validate, heads, c, p, True)
        yield f"nixl-push {model(heads)} hybrid", str(p), str(c), partial(validate, heads, p, c, True)


def copier(name: str, path: str, up: Upstream) -> Iterator[Case]:
    """Carry out Mooncake's or FlagCX's copy plan on blocks of one byte a head. Wrong bytes count as a refusal."""
    up.load("vllm/distributed/kv_transfer/kv_connector/utils.py", "TransferTopology")
    up.load(path, "_get_tp_ratio", "_compute_sender_transfer_plan", "_validate_asymmetric_region_lengths")

    def sources(heads: int, p: Side, c: Side, rank: int) -> list[int]:
        def topology(side: Side) -> Any:
            return up.names["TransferTopology"](rank, side.tp, 1, "", not heads, False, heads or 1, [])

        def held(side: Side, tp: int) -> list[int]:
            first = tp * heads // side.tp
            return list(range(first, first + max(1, heads // side.tp)))

        options = {"producer_cache_replicated": topology(p).local_replicates_kv_cache}
        if name != "flagcx":
            options["total_num_kv_heads"] = heads or None
        block: list[int | None] = [None] * len(held(c, rank))
        senders = []
        for tp in topology(c).handshake_target_ranks(p.tp):
            sent = held(p, tp)
            regions = ([SimpleNamespace(kv_block_len=len(b))] for b in (sent, block))
            assert up.names["_validate_asymmetric_region_lengths"](*regions, p.tp, c.tp, **options) is None
            plan = up.names["_compute_sender_transfer_plan"](tp, p.tp, rank, c.tp, len(sent), len(block), **options)
            sends, source, target, length = plan
            if sends:
                block[target : target + length] = sent[source : source + length]
                senders.append(tp)
        assert block == held(c, rank)
        return senders

    for heads, tp, to in itertools.product((0, 1, 2, 8), (1, 2, 4, 8, 16), (1, 2, 4, 8, 16)):
        p, c = Side(tp), Side(to)
        yield f"{name} {model(heads)}", str(p), str(c), partial(each_rank, c, partial(sources, heads, p, c))


def main() -> None:
    newer = sys.argv[2:] == ["--newer"]
    connectors: list[Callable[[Upstream], Iterator[Case]]] = [ascend, ascend_layerwise, sglang, nixl]
    if newer:
        mooncake = "vllm/distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py"
        connectors.append(partial(copier, "mooncake +replicated_heads", mooncake))
        connectors.append(partial(copier, "flagcx", "flagcx_connector.py"))
    for cases in connectors:
        for shared, producer, consumer, run in cases(Upstream(Path(sys.argv[1]), newer)):
            vector: dict[str, Any] = {"shared": shared.strip(), "producer": producer, "consumer": consumer}
            try:
                sources = run()
                if sources is not None:
                    vector["sources"] = sources
            except (AssertionError, RuntimeError):
                vector["rejected"] = True
            print(json.dumps(vector, separators=(",", ":")))


if __name__ == "__main__":
    main()
