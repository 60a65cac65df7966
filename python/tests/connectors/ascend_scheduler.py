"""Takes one leg of a request through the scheduler's side of vllm-ascend's connector, as vLLM's scheduler would."""

from types import SimpleNamespace

from shapes import MOVED
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.request import Request

END, WORD = 2, 7
BLOCKS = SimpleNamespace(get_unhashed_block_ids_all_groups=lambda: (MOVED,), get_block_ids=lambda: (MOVED,))


def schedule(config, cache_config, request_id, body):
    """Returns the worker's metadata, and the reply's kv_transfer_params."""
    connector = KVConnectorFactory.create_connector(config, KVConnectorRole.SCHEDULER, cache_config)
    scheduler = connector.connector_scheduler
    sampling = SamplingParams(
        max_tokens=body["max_tokens"],
        min_tokens=body.get("min_tokens", 0),
        extra_args={"kv_transfer_params": body.get("kv_transfer_params")},
    )
    sampling.update_from_generation_config({}, END)
    prompt = [WORD] * (len(MOVED) * config.cache_config.block_size)
    request = Request(request_id, prompt, sampling, None)
    remote_tokens, _ = scheduler.get_num_new_matched_tokens(request, 0)
    scheduler.update_state_after_alloc(request, BLOCKS, remote_tokens)
    if remote_tokens:
        return scheduler.build_connector_meta(None), None
    # A stand-in for a model that ends as soon as it may. The connector keeps no blocks of a request that stopped.
    stopped = False
    while not stopped:
        request.append_output_token_ids(WORD if request.num_output_tokens < sampling.min_tokens else END)
        stopped = check_stop(request, config.model_config.max_model_len)
    _, params = scheduler.request_finished(request, (MOVED,))
    return scheduler.build_connector_meta(None), params
