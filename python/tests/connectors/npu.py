"""Stand-ins for the device calls that the connectors make."""

import contextlib
import sys
from unittest import mock

import torch


def gather(key_cache, value_cache, block_table, lengths, *, seq_offset, key, value):
    for cache, out in ((key_cache, key), (value_cache, value)):
        out.copy_(cache[block_table[0].long()].flatten(0, 1))


def scatter(*, key, value, key_cache, value_cache, slot_mapping, cache_mode):
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache.flatten(0, 1)[slot_mapping.long()] = rows


class Immediate:
    """An event or a stream. The CPU has finished an operation when its call returns."""

    def record(self):
        pass

    wait = synchronize = record


def install():
    torch.npu = mock.MagicMock(
        Event=Immediate,
        Stream=Immediate,
        stream=lambda stream: contextlib.nullcontext(),
        current_device=lambda: 0,
        is_available=lambda: False,
    )
    sys.modules["torch_npu"] = mock.MagicMock(npu_gather_pa_kv_cache=gather, npu_scatter_pa_kv_cache=scatter)
