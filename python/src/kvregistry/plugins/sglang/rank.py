"""Attaches to each Mooncake KV manager that a scheduler builds: one at its start, and one at each switch of role."""

import dataclasses
import functools
import itertools
import threading
import uuid
from typing import Any

from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager, MooncakeKVReceiver
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue

from ..core import hooks
from ..core.publisher import publisher_of
from ..core.settings import Settings
from . import decode, prefill, spec

_QUEUE_HOOKS = hooks.Hooks(methods={"_init_kv_manager": ()})
_MANAGER_HOOKS = hooks.Hooks(methods={"teardown": ()})


def install(what: str, installed: hooks.Changes) -> None:
    """Wraps the queues and not the manager's constructor, since they go on setting a manager up after that."""
    queues = (PrefillBootstrapQueue, DecodePreallocQueue)
    for queue in queues:
        hooks.require(queue, _QUEUE_HOOKS)
    hooks.require(MooncakeKVManager, _MANAGER_HOOKS)
    hooks.require(MooncakeKVReceiver, decode.RECEIVER_HOOKS)
    switches = itertools.count()

    def attaching(stock: Any) -> Any:
        @functools.wraps(stock)
        def init_kv_manager(queue: Any, *args: Any, **kwargs: Any) -> Any:
            manager = stock(queue, *args, **kwargs)
            if type(manager) is MooncakeKVManager:  # Ascend's backend is a subclass, with another transport.
                with hooks.or_stock(what) as changes:
                    changes.callback(installed.close)  # The agent registers this engine from here on, in any role.
                    _attach(manager, next(switches), queue.scheduler.model_config, changes)
            return manager

        return init_kv_manager

    decode.extend(MooncakeKVReceiver, installed)
    for queue in queues:
        installed.set(queue, "_init_kv_manager", attaching(queue._init_kv_manager))


def _after_switches(settings: Settings, switches: int) -> Settings:
    """A boot's role is fixed, so each switch begins another. Without an agent, all ranks derive the same id for it."""
    boot_id = settings.boot_id
    for _ in range(0 if settings.agent else switches):
        boot_id = str(uuid.uuid5(uuid.UUID(boot_id), "role switch"))
    return dataclasses.replace(settings, switches=switches, boot_id=boot_id)


def _attach(manager: Any, switches: int, model_config: Any, changes: hooks.Changes) -> None:
    settings, declared, worker = spec.declare(manager, model_config)
    settings = _after_switches(settings, switches)
    side: decode.Prefills | prefill.Decoders
    if declared.role == "decode":
        side = decode.Prefills(manager, MooncakeKVReceiver, settings, worker.rank, changes)
    else:
        side = prefill.Decoders(manager, settings, worker.rank, changes)
    publisher = changes.own(publisher_of(settings, declared, [worker]))

    def close() -> None:
        publisher.close()
        side.peers.close()

    def teardown(stock: Any) -> None:
        side.detach()
        threading.Thread(target=close, name="kvregistry-close", daemon=True).start()
        stock()

    changes.wrap(manager, "teardown", teardown)
    publisher.start()
