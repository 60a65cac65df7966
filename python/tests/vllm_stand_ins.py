"""Stand-ins for the few fields of vLLM's objects that the connector reads. tests/vllm uses the real ones."""

from types import SimpleNamespace

from kvregistry.plugins.vllm.nixl import records as nixl_records


def config(
    settings=None, *, kv_role="kv_producer", engine_id="e", served_as="m", revision=None, extra=None, **parallel
):
    sizes = {
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "prefill_context_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "data_parallel_index": 0,
        "data_parallel_rank_local": 0,
        "data_parallel_external_lb": False,
        "data_parallel_hybrid_lb": False,
    }
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(
            kv_role=kv_role,
            engine_id=engine_id,
            enable_permute_local_kv=False,
            kv_connector_extra_config={"kvregistry": settings, **(extra or {})},
        ),
        parallel_config=SimpleNamespace(**sizes | parallel),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=False),
        load_config=SimpleNamespace(load_format="auto", download_dir=None),
        speculative_config=None,
        model_config=SimpleNamespace(
            model="org/m",
            served_model_name=served_as,
            revision=revision,
            dtype="torch.bfloat16",
            use_mla=False,
            max_model_len=4096,
            get_total_num_hidden_layers=lambda: 30,
            get_total_num_kv_heads=lambda: 8,
        ),
    )


def declare(config, engine_id="e", keys=((0, 0),), hybrid=False, environ=None):
    """Returns the settings, spec and workers of an engine whose records have the given (stage, rank) keys."""
    records = [
        nixl_records.Record(
            stage=stage,
            rank=rank,
            compatibility_hash="9f2c",
            payload=f"{stage}/{rank}".encode(),
            metadata={
                "engine_id": engine_id,
                "kv_caches_base_addr": [2**63 + rank],
                "block_lens": [4096],
                "block_size": 16,
                "kv_cache_layout": "LBHNC",
                "attn_backend_name": "FLASH_ATTN",
            },
        )
        for stage, rank in keys
    ]
    settings = nixl_records.settings(config, environ or {})
    spec = nixl_records.spec(config, settings, records[0], version="0.36.0", hybrid=hybrid)
    workers = nixl_records.workers(records, config.parallel_config.tensor_parallel_size, "127.0.0.1", 5600)
    return settings, spec, workers
