"""A stand-in for SGLang's CUDA kernels, which SGLang imports even on a CPU. Every name exists, and fails if called."""

import importlib.machinery
import sys

__path__ = []


def __getattr__(name):
    # SGLang falls back to its own scalar types if that import fails.
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel is a stand-in, so {name} cannot run")

    return kernel


class _Submodules:
    def find_spec(self, name, path=None, target=None):
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
