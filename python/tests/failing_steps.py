"""Fails the steps of a plug-in's start-up, one at a time.

A step is a place where a plug-in calls a function of the package. They are found as they run, so a new one is tested
without being listed.
"""

import inspect
import sys
from pathlib import Path

import kvregistry

_PACKAGE = str(Path(kvregistry.__file__).parent)
# These change nothing, so a failure as one of them is entered stands for any inside it.
_READERS = {"config", "hooks", "records", "settings", "spec", "versions", "watch"}
# These only lead to hooks.or_stock or to the engine's own code, or note what is to be undone.
_NOT_STEPS = {"activate", "agent_path", "switch", "describe", "_extended", "_or_stock", "_stock", "serve", "own"}


class Injected(ValueError):
    pass


class FailingStep:
    """Inside the block, the step with this number raises. step then names it, or is None if there were fewer."""

    def __init__(self, number):
        self.step, self._number, self._seen = None, number, set()

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exc_info):
        sys.settrace(None)

    def _trace(self, frame, event, arg):
        code, caller = frame.f_code, frame.f_back
        if not code.co_filename.startswith(_PACKAGE) or code.co_name in _NOT_STEPS or code.co_name.startswith("<"):
            return
        if not code.co_flags & caller.f_code.co_flags & inspect.CO_OPTIMIZED:
            return  # One of them is the body of a module or a class.
        path = Path(caller.f_code.co_filename)
        if code.co_flags & inspect.CO_GENERATOR or not path.is_relative_to(f"{_PACKAGE}/plugins"):
            return
        step = f"{code.co_name} at {path.name}:{caller.f_lineno}"
        if path.stem not in _READERS and step not in self._seen:
            self._seen.add(step)
            if len(self._seen) > self._number:
                self.step = step
                raise Injected(f"injected into {step}")  # Python then stops tracing.
