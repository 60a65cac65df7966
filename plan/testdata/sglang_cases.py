"""The cases for SGLang."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from upstream import Case, Side, Upstream, each_rank, model

PATH = "sglang/srt/disaggregation/common/conn.py"


def handshakes(up: Upstream) -> Iterator[dict[str, Any]]:
    yield {"handshake": "PrefillServerInfo", "names": up.fields(PATH, "PrefillServerInfo")}


def sglang(up: Upstream) -> Iterator[Case]:
    up.names["LEGACY_WIRE"] = None  # The default argument of a method that is not called.
    manager_class = up.methods(PATH, "CommonKVManager")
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

    newer = up.release >= (1, 0)
    modes = ["", "+all_cp_ranks", "+kv_sharding", *["+layer_split"] * newer]
    for heads, mode, tp, to, pcp in itertools.product(
        (0, 8), modes, (1, 2, 8), (1, 2, 8), (1, 2, 8) if newer else (1, 2)
    ):
        p, c = Side(tp, pcp), Side(to)
        yield (
            f"sglang {model(heads)} {mode}",
            str(p),
            str(c),
            partial(each_rank, c, partial(sources, not heads, mode, p, c)),
        )
