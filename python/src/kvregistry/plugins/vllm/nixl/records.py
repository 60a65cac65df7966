"""Turns vLLM's NIXL handshake records into settings, a spec and workers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....engine import Rank, Spec, Worker
from ...core.settings import Settings
from .. import config as vllm_config


@dataclass(frozen=True, kw_only=True)
class Record:
    """One rank's answer to a NIXL handshake."""

    stage: int
    rank: int
    compatibility_hash: str
    metadata: Mapping[str, Any]
    """The fields of its NixlAgentMetadata."""
    payload: bytes
    """The bytes that the side channel sends."""


def settings(config: Any, environ: Mapping[str, str] = os.environ) -> Settings:
    extra = config.kv_transfer_config.kv_connector_extra_config
    enforce = bool(extra.get("enforce_handshake_compat", True))
    return replace(vllm_config.settings(config, environ), enforce_compatibility=enforce)


def spec(config: Any, settings: Settings, record: Record, *, version: str, hybrid: bool) -> Spec:
    features = []
    if config.kv_transfer_config.enable_permute_local_kv:
        features.append("permute_local_kv")
    if not settings.enforce_compatibility:
        features.append("skip_compat_hash")
    return vllm_config.spec(
        config,
        settings,
        connector="nixl",
        version=version,
        hybrid=hybrid,
        block_size=record.metadata["block_size"],
        layout=record.metadata["kv_cache_layout"],
        attention_backend=record.metadata["attn_backend_name"],
        compatibility_hash=record.compatibility_hash if settings.enforce_compatibility else "",
        features=features,
    )


def workers(records: Sequence[Record], tp_size: int, host: str, port: int, memory_epoch: int = 0) -> list[Worker]:
    """Returns the workers in rank order. All ranks of a DP engine share its side channel."""
    found = [
        Worker(
            # Where PCP shards the cache, vLLM numbers its ranks after the TP ranks.
            rank=Rank(pp=record.stage, tp=record.rank % tp_size, pcp=record.rank // tp_size),
            host=host,
            ports={"side_channel": port},
            engine_id=record.metadata["engine_id"],
            kv_base_addrs=tuple(record.metadata["kv_caches_base_addr"]),
            block_lens=tuple(record.metadata["block_lens"]),
            payload=record.payload,
            memory_epoch=memory_epoch,
        )
        for record in records
    ]
    return sorted(found, key=lambda worker: worker.rank)


def payloads(workers: Sequence[Worker], tp_size: int) -> dict[tuple[int, int], bytes]:
    """Returns the workers' payloads under the stage and rank by which the side channel knows them."""
    return {(w.rank.pp, w.rank.pcp * tp_size + w.rank.tp): w.payload for w in workers if w.payload}
