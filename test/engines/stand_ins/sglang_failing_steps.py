"""An SGLang plug-in for the tests, loaded in place of kvregistry's. It starts that one again and again on the rank's
real KV manager, failing the next step each time, and writes down what each failure has left changed.

Publishing is the last step, and that one always fails. So the engine serves after a failure of every step.
"""

import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

from failing_steps import FailingStep, Injected
from kvregistry.plugins import sglang as entry_point
from kvregistry.plugins.core.agent import Report


def register():
    from sglang.srt.disaggregation.decode import DecodePreallocQueue
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVReceiver
    from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue

    classes = DecodePreallocQueue, PrefillBootstrapQueue, MooncakeKVReceiver
    for queue in classes[:2]:
        queue._init_kv_manager = _failing_each_step(queue._init_kv_manager, classes)


def _failing_each_step(stock, classes):
    def init_kv_manager(queue):
        manager, changed = stock(queue), {}
        with (
            mock.patch.object(type(queue), "_init_kv_manager", lambda queue: manager),
            mock.patch.object(Report, "start", _fail_the_last_step),
        ):
            before = _methods(manager, *classes)
            for number in itertools.count():
                with FailingStep(number) as failing:
                    entry_point.register()
                    queue._init_kv_manager()
                changed[failing.step or "the last step"] = sorted(
                    name for name, _ in _methods(manager, *classes) ^ before
                )
                if failing.step is None:
                    break
        Path(f"{os.environ['PROBE_PATH']}.steps").write_text(json.dumps(changed))
        return manager

    return init_kv_manager


def _fail_the_last_step(publisher):
    sys.settrace(None)  # Undoing the changes has no steps to fail.
    raise Injected("injected into the last step")


def _methods(*targets):
    members = [member for target in targets for member in vars(target).items()]
    return {(name, id(value)) for name, value in members if callable(value) or name == "kvregistry"}
