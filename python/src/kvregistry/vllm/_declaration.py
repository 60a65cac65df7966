"""Turns vLLM's configuration and handshake records into a spec and workers."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine import KV, Model, Parallel, Rank, Spec, Worker
from ._settings import Settings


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


def spec(
    config: Any,
    settings: Settings,
    record: Record,
    *,
    version: str,
    hybrid: bool,
    pp_partition: str | None,
    pipeline_pull: bool,
) -> Spec:
    """Describes the engine of a VllmConfig. The cache's format comes from a record, as the workers choose it."""
    model, parallel = config.model_config, config.parallel_config
    stages = parallel.pipeline_parallel_size
    dtype, model_dtype = config.cache_config.cache_dtype, str(model.dtype).removeprefix("torch.")
    features = ["unequal_dcp"]
    if pipeline_pull:
        features.append("pipeline_pull")
    if config.kv_transfer_config.enable_permute_local_kv:
        features.append("permute_local_kv")
    if not settings.enforce_compatibility:
        features.append("skip_compat_hash")
    return Spec(
        role=settings.role,
        connector="nixl",
        endpoint=settings.endpoint,
        labels=settings.labels,
        features=tuple(features),
        model=Model(
            name=_as_typed(model.served_model_name),
            # Without --revision, vLLM has "main" if it reached the hub and None if it did not.
            revision="" if model.revision in (None, "main") else str(model.revision),
            layers=model.get_total_num_hidden_layers(),
            kv_heads=model.get_total_num_kv_heads(),
            mla=model.use_mla,
            hybrid=hybrid,
        ),
        kv=KV(
            dtype=model_dtype if dtype == "auto" else dtype,
            block_size=record.metadata["block_size"],
            layout=record.metadata["kv_cache_layout"],
            hash=record.compatibility_hash if settings.enforce_compatibility else "",
            fabric=settings.fabric,
            dtype_setting=dtype,
            engine_version=version,
            model_path=_as_typed(model.model),
            model_dtype=model_dtype,
            attention_backend=record.metadata["attn_backend_name"],
            draft=_draft(config.speculative_config),
        ),
        parallel=Parallel(
            pp=stages,
            tp=parallel.tensor_parallel_size,
            pcp=parallel.prefill_context_parallel_size,
            dcp=parallel.decode_context_parallel_size,
            pp_layers=tuple(map(int, pp_partition.split(","))) if pp_partition and stages > 1 else (),
            dp_offset=settings.dp_offset,
        ),
    )


def _as_typed(model: str) -> str:
    """Returns a model's name as the API server gives it, from the command line that vLLM's processes inherit.

    With HF_HUB_OFFLINE, the engine's configuration has the cache's folder in place of a repository's id.
    """
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", model)
    if cached is None:
        return model
    repository = cached[1].replace("--", "/")
    typed = {word.rpartition("=")[2] for word in sys.argv}
    return repository if repository in typed and model not in typed else model


def _draft(speculative: Any) -> str:
    """Returns the speculative method if vLLM's compatibility hash covers it."""
    if speculative is None:
        return "none"
    # Earlier releases, such as 0.32, ask use_eagle().
    if hasattr(speculative, "uses_target_hidden_states"):
        hashed = speculative.uses_target_hidden_states
    else:
        hashed = speculative.use_eagle()
    return str(speculative.method) if hashed else "none"


def workers(records: Sequence[Record], tp_size: int, host: str, port: int) -> list[Worker]:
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
        )
        for record in records
    ]
    return sorted(found, key=lambda worker: worker.rank)
