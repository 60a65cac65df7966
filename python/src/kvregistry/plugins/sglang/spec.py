"""Turns a KV manager and SGLang's configuration into the spec that the agent would learn, and a worker."""

import os
from dataclasses import replace
from typing import Any

import sglang
from sglang.srt import runtime_context as config
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress

from ...engine import KV, HostPort, Model, Parallel, Rank, Spec, Worker
from ..core.peers import address
from ..core.settings import Settings, checkpoint, endpoint_address, read

# A decoder reads the draft KV that these methods write.
_SHARED_DRAFTS = ("DFLASH", "DSPARK")


def declare(manager: Any, model_config: Any) -> tuple[Settings, Spec, Worker]:
    """Every rank of an engine gets the same spec, so it holds nothing that depends on the stage."""
    role = manager.disaggregation_mode.value
    given = config.get_model()
    loaded = checkpoint(given.model_path, given.revision, given.load_format, given.download_dir)
    settings = replace(read(os.environ, role, endpoint=_endpoint(manager)), checkpoint=loaded)
    (tp_size, tp), (cp_size, cp) = manager._registered_attn_tp_cp()
    model = _model(model_config)
    # Routers take the bootstrap server's host from the endpoint, which an agent fills in.
    bootstrap = HostPort("" if settings.agent else endpoint_address(settings.endpoint)[0], manager.bootstrap_port)
    spec = Spec(
        role=role,
        connector="sglang",
        endpoint=settings.endpoint,
        labels=settings.labels,
        bootstrap=bootstrap if role == "prefill" else None,
        model=model,
        kv=_kv(manager, model_config, settings.fabric),
        features=_features(model),
        parallel=Parallel(
            dp=manager.attn_dp_size if manager.system_dp_size == 1 else manager.system_dp_size,
            pp=manager.pp_size,
            tp=tp_size,
            pcp=cp_size,
            dcp=manager.dcp_size,
            pp_layers=_pp_layers(model.layers, manager.pp_size),
        ),
    )
    worker = Worker(
        # The property has that name in both roles.
        rank=Rank(dp=manager.prefill_dp_rank, pp=manager.pp_rank, tp=tp, pcp=cp),
        host=manager.local_ip,
        ports={"zmq": manager.rank_port, "rpc": int(manager.get_session_id().rpartition(":")[2])},
        kv_base_addrs=tuple(manager.kv_args.kv_data_ptrs),
        block_lens=tuple(manager.kv_args.kv_item_lens),
    )
    return settings, spec, worker


def _endpoint(manager: Any) -> str:
    """The endpoint of an engine that has no agent."""
    serving = config.get_serving()
    host = serving.host
    if host in ("0.0.0.0", "::"):
        first_node = manager.dist_init_addr
        host = NetworkAddress.parse(first_node).host if first_node else manager.local_ip
    return f"{'https' if serving.ssl_certfile else 'http'}://{address(host, serving.port)}"


def _model(model_config: Any) -> Model:
    given, text = config.get_model(), model_config.hf_text_config
    return Model(
        name=config.get_serving().served_model_name,
        revision="" if given.revision in (None, "main") else given.revision,
        layers=model_config.num_hidden_layers,
        # On a CPU, SGLang pads the heads to suit the TP size.
        kv_heads=getattr(text, "original_total_num_kv_heads", None) or model_config.get_total_num_kv_heads(),
        mla=bool(getattr(text, "kv_lora_rank", None) or getattr(text, "compress_ratios", None)),
        hybrid=mambaish_config(model_config) is not None,
        context_length=model_config.context_len,
    )


def _kv(manager: Any, model_config: Any, fabric: str) -> KV:
    setting, model_dtype = manager.kv_cache_dtype_str, str(model_config.dtype).removeprefix("torch.")
    draft = config.get_spec().speculative_algorithm or ""
    return KV(
        dtype=model_dtype if setting == "auto" else setting,
        block_size=manager.kv_args.page_size,
        fabric=fabric,
        dtype_setting=setting,
        transfer_backend=manager.transfer_backend,
        engine_version=sglang.__version__,
        model_path=config.get_model().model_path,
        model_dtype=model_dtype,
        draft=draft if draft.upper() in _SHARED_DRAFTS else "none",
    )


def _features(model: Model) -> tuple[str, ...]:
    parallel = config.get_parallel()
    features = {
        "all_cp_ranks": envs.SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER.get() or (model.hybrid and model.mla),
        "kv_sharding": parallel.enable_kv_cache_sharding,
        "layer_split": parallel.enable_dsa_cache_layer_split,
    }
    return tuple(name for name, present in features.items() if present)


def _pp_layers(layers: int, stages: int) -> tuple[int, ...]:
    split = tuple(len(range(*get_pp_indices(layers, stage, stages))) for stage in range(stages))
    return split if len(set(split)) > 1 else ()
