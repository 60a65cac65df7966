"""The cases for vLLM's connectors, and for FlagCX's copy of one."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from upstream import Case, Side, Sources, Upstream, each_rank, model

FOLDER = "vllm/distributed/kv_transfer/kv_connector/"
MOONCAKE = FOLDER + "v1/mooncake/mooncake_connector.py"
# A hybrid's blocks are made of the attention kernel's, here of this many tokens.
KERNEL_BLOCK = 16


def handshakes(up: Upstream) -> Iterator[dict[str, Any]]:
    path = FOLDER + "v1/nixl/metadata.py"
    yield {"handshake": "hash", "names": up.keys(path, "compute_nixl_compatibility_hash")}
    yield {"handshake": "hash of the draft", "names": up.keys(path, "_get_speculative_compatibility_factors")}
    yield {"handshake": "NixlAgentMetadata", "names": up.fields(path, "NixlAgentMetadata")}
    yield {"handshake": "MooncakeXferMetadata", "names": up.fields(MOONCAKE, "MooncakeXferMetadata")}


class Nixl:
    """Runs the checks that a NIXL worker makes on a peer, in the order of its handshake."""

    def __init__(self, up: Upstream) -> None:
        self.names = up.names
        self.views = up.release >= (0, 36)
        layouts = "vllm/v1/kv_cache_layout.py"
        up.run(layouts, up.tree(layouts).body)
        up.load(FOLDER + "utils.py", "EngineTransferInfo", "TransferTopology")
        self.worker_class = up.methods(FOLDER + "v1/nixl/base_worker.py", "NixlBaseConnectorWorker")
        if self.views:
            self._load_views(up)
        else:
            self.push_class = up.methods(FOLDER + "v1/nixl/push_worker.py", "NixlPushConnectorWorker")
            up.names["super"] = lambda: SimpleNamespace(_validate_remote_parallel_config=lambda _: None)

    def _load_views(self, up: Upstream) -> None:
        import torch  # The other releases are recorded without it.

        interface, validation = "vllm/v1/kv_cache_interface.py", FOLDER + "v1/nixl/validation.py"
        up.load(interface, "compute_layer_kv_cache_shape_bytes")
        up.names.update(torch=torch, cdiv=lambda a, b: -(-a // b), MambaSpec=type("MambaSpec", (), {}))
        up.names["AttentionSpec"] = up.methods(interface, "AttentionSpec")
        up.load(FOLDER + "utils.py", "view_block_size_ratio", "pair_shards", "contiguous_byte_ranges")
        up.load(FOLDER + "utils.py", "serialize_layer_meta_tensors", "deserialize_layer_meta_tensors")
        up.load(validation, "validate_remote_parallel_config", "validate_push_block_sizes")
        up.load(validation, "check_remote_pp_supported", "validate_remote_agent_handshake")

    def worker(self, heads: int, hybrid: bool, mode: str, side: Side, rank: int) -> Any:
        block = KERNEL_BLOCK if hybrid else side.block
        own_heads = max(1, heads // side.tp)
        topology = self.names["TransferTopology"](
            rank, side.tp, block, "local", not heads, hybrid, heads or 1, [], dcp_size=side.dcp
        )
        worker = self.worker_class(
            _TRANSFER_MODE=mode,
            transfer_topo=topology,
            transfer_tp_size=side.tp,
            transfer_tp_rank=rank,
            pp_size=side.pp,
            pcp_size=1,
            dcp_size=side.dcp,
            block_size=block,
            use_mla=not heads,
            _has_mamba=hybrid,
            _is_hma_required=hybrid,
            _is_csa_linear=False,
            _mixed_mem_types=False,
            _has_packed_cache=self.names["KVCacheLayout"][side.layout].is_block_outermost,
            _physical_blocks_per_logical_kv_block=side.block // block,
            _physical_blocks_per_group=[side.block // block],
            _groups_match=lambda _: True,
            region_group_ids=[0],
            dst_region_group_ids={"remote": [0]},
            _dst_pairs={"remote": SimpleNamespace(groups_match=True)},
            _remote_stages={"remote": {}},
            _dcp_replicated_groups=(),
            _splits_padded_kernel_rows=False,
            vllm_config=SimpleNamespace(cache_config=SimpleNamespace(enable_prefix_caching=False)),
            use_host_buffer=False,
            backend_name="",
            kv_cache_layout=side.layout,
            transfer_kv_cache_layout=side.layout,
            enable_permute_local_kv=False,
            kv_transfer_config=SimpleNamespace(enable_permute_local_kv=False),
            _head_sharded_draft_regions=(),
            _layer_specs={},
            _transfer_layer_region_indices=(),
            _is_region_replicated=lambda _: False,
            block_len_per_layer=[block * own_heads],
            dst_num_blocks={"remote": 1},
        )
        if self.views:
            spec = self.names["AttentionSpec"](
                has_layer_views=True,
                block_size=side.block,
                num_heads=own_heads,
                num_kv_heads=own_heads,
                state_content_size_bytes=1,
                get_num_kernel_states=lambda tokens: tokens,
            )
            order = self.names["KVCacheLayout"][side.layout].layer_view_order
            views = spec.slice_for_tp_transfer(worker._transfer_block(spec, 0, block * own_heads, order))
            worker.region_members = [["layer"]]
            worker._layer_specs, worker._layer_views = {"layer": spec}, {"layer": (views, True)}
        return worker

    def metadata(self, worker: Any) -> SimpleNamespace:
        peer = SimpleNamespace(
            engine_id="remote",
            block_size=worker.block_size,
            kv_cache_layout=worker.kv_cache_layout,
            physical_blocks_per_logical_kv_block=worker._physical_blocks_per_logical_kv_block,
            physical_blocks_per_group=worker._physical_blocks_per_group,
            pcp_size=1,
            dcp_size=worker.dcp_size,
            attn_backend_name="",
            block_lens=worker.block_len_per_layer,
            block_strides=worker.block_len_per_layer,
            kv_caches_base_addr=[0],
            num_blocks=1,
            region_num_blocks=None,
            region_group_ids=None,
            region_names=None,
            region_mem_types=None,
        )
        if self.views:
            views, _ = worker._layer_views["layer"]
            peer.layer_meta_tensors = {"layer": self.names["serialize_layer_meta_tensors"](views)}
        return peer

    def handshake(self, heads: int, hybrid: bool, mode: str, local: Side, remote: Side, rank: int) -> list[int]:
        """Returns the remote ranks with which the rank moves bytes, if the release has layer views."""
        worker = self.worker(heads, hybrid, mode, local, rank)
        peer = self.metadata(self.worker(heads, hybrid, mode, remote, 0))
        info = self.names["EngineTransferInfo"](
            remote.tp, peer.block_lens[0], peer.block_size, 1, remote_dcp_size=remote.dcp
        )
        worker.transfer_topo.register_remote_engine("remote", info)
        if not self.views:
            worker._validate_remote_parallel_config(peer)
            if mode == "push" and hasattr(self.push_class, "_validate_remote_parallel_config"):
                self.push_class._validate_remote_parallel_config(worker, peer)
            if remote.pp > 1:
                worker._check_remote_pp_supported(peer)
            worker._validate_remote_agent_handshake(peer, remote.tp, remote.dcp)
            return []
        targets = worker.transfer_topo.handshake_target_ranks(remote.tp, remote.dcp)
        self.names["validate_remote_parallel_config"](1, local.dcp, peer)
        if mode == "push":
            self.names["validate_push_block_sizes"](worker, peer)
        if remote.pp > 1:
            self.names["check_remote_pp_supported"](worker, peer)
        self.names["validate_remote_agent_handshake"](worker, peer, remote.tp, remote.dcp)
        (ranges,) = worker._tp_byte_ranges(peer, [(0, 0)], remote.tp, remote.dcp, receiving=mode == "pull")
        assert set(ranges) <= set(targets), "it moves bytes with a rank that it has not met"
        return sorted(ranges)

    def sources(self, heads: int, hybrid: bool, mode: str, p: Side, c: Side) -> Sources | None:
        if mode == "pull":
            found = each_rank(c, partial(self.handshake, heads, hybrid, mode, c, p))
        else:
            targets = each_rank(p, partial(self.handshake, heads, hybrid, mode, p, c))
            found = each_rank(c, lambda rank: [tp for tp in range(p.tp) if rank in targets[tp]])
        # A hybrid's state and the stages have senders that one attention layer does not show.
        return found if self.views and not hybrid and p.pp == 1 else None


def nixl_grid(up: Upstream) -> Iterator[tuple[int, bool, tuple[str, ...], Side, Side]]:
    sizes, both = (1, 2, 4, 8), ("pull", "push")
    formats = [(16, "LBHNC", 16, "LBHNC"), (16, "LBHNC", 32, "LBHNC"), (32, "LBHNC", 16, "LBHNC")]
    formats += [(16, "LBNHC", 16, "LBNHC"), (16, "LBHNC", 16, "LBNHC")]
    for heads, tp, to, (block, layout, to_block, to_layout) in itertools.product((0, 4), sizes, sizes, formats):
        yield heads, False, both, Side(tp, block=block, layout=layout), Side(to, block=to_block, layout=to_layout)
    side = partial(Side, layout="LBHNC")
    for heads, tp, to, to_block in itertools.product((0, 2), sizes, (1, 2, 4), (400, 528)):
        yield heads, True, both, side(tp, block=400), side(to, block=to_block)
    yield 0, False, both, side(2), side(3)
    # Older releases refuse a push with DCP, and a pull from stages, before or without the functions that run here.
    modes = both if up.release >= (0, 36) else ("pull",)
    shapes = ((1, 1), (2, 1), (2, 2), (4, 1), (4, 4))
    for hybrid, (tp, dcp), (to, to_dcp) in itertools.product((False, True), shapes, shapes):
        if dcp * to_dcp > 1:
            yield 0, hybrid, modes, side(tp, dcp=dcp), side(to, dcp=to_dcp)
    if up.release >= (0, 35):
        for heads, hybrid, layout in itertools.product((0, 4), (False, True), ("LBHNC", "BLHNC")):
            yield heads, hybrid, ("pull",), Side(2, pp=2, layout=layout), Side(2, layout=layout)
        yield 0, False, ("pull",), side(2, pp=2), side(2, dcp=2)


def nixl(up: Upstream) -> Iterator[Case]:
    checks = Nixl(up)
    for heads, hybrid, modes, p, c in nixl_grid(up):
        for mode in modes:
            shared = f"{'nixl' if mode == 'pull' else 'nixl-push'} {model(heads)}" + " hybrid" * hybrid
            yield shared, str(p), str(c), partial(checks.sources, heads, hybrid, mode, p, c)


def mooncake(up: Upstream) -> Iterator[Case]:
    yield from copier("mooncake", MOONCAKE, up)
    if up.release >= (0, 36):
        yield from copier("mooncake-pull", MOONCAKE, up)


def flagcx(up: Upstream) -> Iterator[Case]:
    return copier("flagcx", "flagcx_connector.py", up)


def pulled_plan(up: Upstream, worker_class: Any, *sizes: int, **options: Any) -> Any:
    """Takes the arguments of _compute_sender_transfer_plan, and returns the plan that the reader makes from them."""
    tp, p_size, rank, c_size, sent, held = sizes
    regions = SimpleNamespace(kv_block_len=sent), SimpleNamespace(kv_block_len=held)
    up.names["plan_transfer_descriptors"] = lambda *_, plan, **__: (plan(*regions), None, None, [], None)
    worker = worker_class(
        tp_rank=rank,
        tp_size=c_size,
        _total_num_kv_heads=lambda: options["total_num_kv_heads"],
        kv_cache_config=SimpleNamespace(transfer_groups=[]),
    )
    meta = SimpleNamespace(remote_tp_rank=tp, remote_tp_size=p_size, physical_blocks_per_logical=1, **options)
    return worker._plan_reads(meta, {}, {}, [], [])[1]


def copier(name: str, path: str, up: Upstream) -> Iterator[Case]:
    """Carry out Mooncake's or FlagCX's copy plan on blocks of one byte a head. Wrong bytes count as a refusal."""
    up.load(FOLDER + "utils.py", "TransferTopology")
    up.load(path, "_get_tp_ratio", "_compute_sender_transfer_plan", "_validate_asymmetric_region_lengths")
    up.names["cdiv"] = lambda a, b: -(-a // b)
    copy_plan = up.names["_compute_sender_transfer_plan"]
    if name == "mooncake-pull":
        reader = up.methods(FOLDER + "v1/mooncake/mooncake_pull_connector.py", "MooncakePullConnectorWorker")
        copy_plan = partial(pulled_plan, up, reader)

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
            sends, source, target, length = copy_plan(tp, p.tp, rank, c.tp, len(sent), len(block), **options)
            if sends:
                block[target : target + length] = sent[source : source + length]
                senders.append(tp)
        assert block == held(c, rank)
        return senders

    for heads, tp, to in itertools.product((0, 1, 2, 8), (1, 2, 4, 8, 16), (1, 2, 4, 8, 16)):
        p, c = Side(tp), Side(to)
        yield f"{name} {model(heads)}", str(p), str(c), partial(each_rank, c, partial(sources, heads, p, c))
