"""What a VllmConfig declares: the settings and the spec of one DP engine, whichever connector it has."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from ..._checks import check_name
from ...engine import KV, HostPort, Model, Parallel, Spec
from ...errors import Invalid
from ..core.settings import Settings, check_labels, checkpoint, endpoint_address, read
from .launch import DP_RANKS

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_KEYS = ("name", "endpoint", "role", "labels", "fabric", "ttl_seconds", "probe_endpoint")
_WHERE = "kv_connector_extra_config.kvregistry"


def settings(config: Any, environ: Mapping[str, str] = os.environ) -> Settings:
    """Reads the environment and kv_connector_extra_config.kvregistry. Raises Invalid for the first wrong setting.

    They are those of one DP engine, whose workers all have the DP rank 0. An agent joins the DP engines behind its
    endpoint. Without one, each registers for itself, as NAME-dpRANK.
    """
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    given = _given(transfer.kv_connector_extra_config)
    role = _typed(given, "role", _ROLES[transfer.kv_role], "a string")
    if role not in _ROLES.values():
        raise Invalid(f"{_WHERE}.role is {role!r}: want prefill, decode or both")
    ttl = _typed(given, "ttl_seconds", Settings.ttl, "a whole number from 2 to 300")
    if not 2 <= ttl <= 300:
        raise Invalid(f"{_WHERE}.ttl_seconds is {ttl}: want a whole number from 2 to 300")
    found = read(
        environ,
        role,
        name=_typed(given, "name", "", "a string"),
        endpoint=_typed(given, "endpoint", "", "a URL"),
        fabric=_typed(given, "fabric", "", "a string"),
    )
    model, load = config.model_config, config.load_config
    found = replace(
        found,
        labels={**check_labels(f"{_WHERE}.labels", given.get("labels")), **found.labels},
        checkpoint=checkpoint(model.model, model.revision, load.load_format, load.download_dir),
        dp_offset=_dp_offset(parallel),
        dp_index=parallel.data_parallel_index,
        port_offset=_port_offset(parallel),
    )
    probes = _typed(given, "probe_endpoint", True, "true or false")
    # For a dense model, vLLM gives each DP engine a DP size of 1. Only the suffix on the engine id marks it.
    suffix = f"dp{found.dp_index}"
    is_dp_engine = transfer.engine_id.endswith(f"_{suffix}")
    if found.agent:
        ranks = int(environ.get(DP_RANKS) or (0 if is_dp_engine else 1))
        if found.dp_offset >= ranks:
            raise Invalid(
                f"DP rank {found.dp_offset} is not among the {ranks} that vLLM's first process has handed down"
            )
        return replace(found, dp_ranks=ranks)

    name, endpoint, address = found.name, found.endpoint, found.probe
    if is_dp_engine:
        name = check_name("the engine's name", f"{name}-{suffix}")
    if address is not None and found.port_offset:
        endpoint = _with_port(endpoint, address[1] + found.port_offset)
        address = endpoint_address(endpoint)
    return replace(found, name=name, endpoint=endpoint, ttl=ttl, probe=address if probes else None)


def spec(
    config: Any,
    settings: Settings,
    *,
    connector: str,
    version: str,
    hybrid: bool,
    block_size: int,
    layout: str = "",
    attention_backend: str = "",
    compatibility_hash: str = "",
    transfer_mode: str = "",
    features: Sequence[str] = (),
    bootstrap: HostPort | None = None,
) -> Spec:
    """Describes the engine. Every process that publishes one of its ranks must give the same arguments.

    connector is the registry's name for it, version is vllm.__version__, and hybrid is the KVCacheConfig's
    has_mamba_layers. The workers choose the block size, the layout and the backend, so the caller gives those.
    """
    model, parallel = config.model_config, config.parallel_config
    stages, pp_partition = parallel.pipeline_parallel_size, os.environ.get("VLLM_PP_LAYER_PARTITION")
    dtype, model_dtype = config.cache_config.cache_dtype, str(model.dtype).removeprefix("torch.")
    if dtype == "fp8_ds_mla":
        dtype = ""  # A worker writes this over "auto" or "fp8", which the engine's other processes go on reporting.
    draft = _hashed_draft(config.speculative_config)
    return Spec(
        role=settings.role,
        connector=connector,
        endpoint=settings.endpoint,
        labels=settings.labels,
        bootstrap=bootstrap,
        features=tuple(features),
        model=Model(
            name=_as_typed(model.served_model_name),
            # Without --revision, vLLM has "main" if it reached the hub and None if it did not.
            revision="" if model.revision in (None, "main") else str(model.revision),
            layers=model.get_total_num_hidden_layers(),
            kv_heads=model.get_total_num_kv_heads(),
            mla=model.use_mla,
            hybrid=hybrid,
            context_length=model.max_model_len,
        ),
        kv=KV(
            dtype=model_dtype if dtype == "auto" else dtype,
            block_size=block_size,
            layout=layout,
            hash=compatibility_hash,
            fabric=settings.fabric,
            dtype_setting=dtype,
            engine_version=version,
            model_path=_as_typed(model.model),
            model_dtype=model_dtype,
            attention_backend=attention_backend,
            draft=str(draft.method) if draft else "none",
            draft_model=_draft_model(draft, model.model) if draft else "",
            hybrid_manager=not config.scheduler_config.disable_hybrid_kv_cache_manager,
            sliding_window_dtype=getattr(config.cache_config, "sliding_window_cache_dtype", None) or "none",
            transfer_mode=transfer_mode,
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
    typed = set(re.split(r'[\s="]+', " ".join(sys.argv)))  # A draft model is inside JSON.
    return repository if repository in typed and model not in typed else model


def _hashed_draft(speculative: Any) -> Any:
    """Returns the speculative configuration if vLLM's compatibility hash covers it, and otherwise None."""
    if speculative is None:
        return None
    # Earlier releases, such as 0.32, ask use_eagle().
    if hasattr(speculative, "uses_target_hidden_states"):
        return speculative if speculative.uses_target_hidden_states else None
    return speculative if speculative.use_eagle() else None


def _draft_model(speculative: Any, target: str) -> str:
    if speculative.model in (None, target):
        return ""
    revision = "" if speculative.revision in (None, "main") else f"@{speculative.revision}"
    return _as_typed(speculative.model) + revision


def _given(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in extra:
        if key != "kvregistry" and re.sub(r"[-_]", "", key.lower()).startswith("kvregistry"):
            raise Invalid(f"kv_connector_extra_config has {key!r}: the settings go in one object, {_WHERE}")
    given = extra.get("kvregistry")
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise Invalid(f"{_WHERE} is {given!r}: want an object")
    for key in given:
        if key in ("server", "namespace", "token"):
            raise Invalid(f"{_WHERE} has no {key!r}: set KVREGISTRY_{key.upper()} in the environment")
        if key not in _KEYS:
            raise Invalid(f"{_WHERE} has no {key!r}: want one of {', '.join(_KEYS)}")
    return given


def _typed(given: Mapping[str, Any], key: str, default: Any, want: str) -> Any:
    value = given.get(key)
    if value is None:
        return default
    if type(value) is not type(default):
        raise Invalid(f"{_WHERE}.{key} is {value!r}: want {want}")
    return value


def _port_offset(parallel: Any) -> int | None:
    """Returns the local DP rank under --data-parallel-multi-port-external-lb, which vLLM adds to --port, else None.

    vLLM clears that flag from each engine's configuration. Only the command line, which its processes inherit, has it.
    """
    if not parallel.data_parallel_external_lb or sys.argv[1:2] != ["serve"]:
        return None
    # These load the whole API server, which other engines are spared.
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.launchers.dp_supervisor import infer_multi_port_external_lb_start_rank
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(sys.argv[1:])
    if not args.data_parallel_multi_port_external_lb:
        return None
    return int(parallel.data_parallel_index - infer_multi_port_external_lb_start_rank(args))


def _with_port(endpoint: str, port: int) -> str:
    url = urlsplit(endpoint)
    host = re.sub(r":\d*$", "", url.netloc)
    return url._replace(netloc=f"{host}:{port}").geturl()


def _dp_offset(parallel: Any) -> int:
    """Returns the X-data-parallel-rank that picks this engine. An API server numbers only the engines behind it."""
    if parallel.data_parallel_external_lb:
        return 0
    return int(parallel.data_parallel_rank_local if parallel.data_parallel_hybrid_lb else parallel.data_parallel_index)
