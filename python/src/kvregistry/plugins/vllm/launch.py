"""What vLLM's first process hands down to its engine cores and workers, which get less than the whole configuration."""

import functools
import os
import sys
from typing import Any

from .. import AGENT, DRIVER_AGENT
from ..core import hooks

DP_RANKS = "KVREGISTRY_DP_RANKS"
"""How many DP ranks are behind the endpoint. For a dense model, vLLM tells each engine core that there is one."""

_RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
_SETTINGS = ("PLUGINS", "FABRIC", "REFUSALS", "CONNECT_AHEAD", "CONNECT_CONCURRENCY")
# Ray shows an actor's variables in its dashboard, so the token itself is not among these.
_WITHOUT_AGENT = ("NAME", "ENDPOINT", "BOOT_ID", "LABELS", "SERVER", "SERVER_FILE", "NAMESPACE", "TOKEN_FILE")
_TLS = ("CA_CERT", "CLIENT_CERT", "CLIENT_KEY")


def install(what: str, installed: hooks.Changes) -> None:
    # A process that makes a configuration loads the plug-ins from this module. Others are spared its import.
    arg_utils = sys.modules.get("vllm.engine.arg_utils")
    if arg_utils is None:
        return
    hooks.require(arg_utils.EngineArgs, hooks.Hooks(methods={"create_engine_config": ()}))
    stock = arg_utils.EngineArgs.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = stock(*args, **kwargs)
        if config.kv_transfer_config is not None:
            with hooks.or_stock(what) as changes:
                changes.callback(installed.close)
                hand_down(config.parallel_config)
        return config

    installed.set(arg_utils.EngineArgs, "create_engine_config", create_engine_config)


def hand_down(parallel: Any) -> None:
    ranks = parallel.data_parallel_size_local if parallel.data_parallel_hybrid_lb else parallel.data_parallel_size
    os.environ[DP_RANKS] = str(1 if parallel.data_parallel_external_lb else ranks)
    if parallel.data_parallel_backend != "ray" and not parallel.use_ray:
        return
    # Ray's actors have their own node's environment, and get only the variables that vLLM is told to copy.
    names = [f"KVREGISTRY_{suffix}" for suffix in _SETTINGS]
    if os.environ.get(AGENT):
        os.environ[DRIVER_AGENT] = os.environ[AGENT]
        names += [DRIVER_AGENT, DP_RANKS]
    else:
        names += [f"KVREGISTRY_{suffix}" for suffix in _WITHOUT_AGENT + _TLS]
    given = os.environ.get(_RAY_COPIES, "").split(",")
    os.environ[_RAY_COPIES] = ",".join(dict.fromkeys(filter(None, given + names)))
