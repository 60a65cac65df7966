"""Runs an engine's own bootstrap server class on loopback, without the rest of the engine.

Usage: bootstrap_server.py WHEEL PORT

The modules in REAL are loaded unchanged from the wheel, on the real aiohttp or FastAPI.
Their other imports from the packages in STUBBED are stubs, whose names are printed.
"""

import importlib
import importlib.abc
import sys
import threading
import types
import zipimport
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

HOST = "127.0.0.1"
SGLANG_SERVER = "sglang.srt.disaggregation.common.conn"
VLLM_SERVER = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_utils"
REAL = {SGLANG_SERVER, "sglang.srt.disaggregation.base.conn", "sglang.srt.environ", VLLM_SERVER}
STUBBED = {"sglang", "vllm", "torch", "numpy", "zmq", "requests", "msgspec"}


class Struct:
    """Stands in for msgspec.Struct, the base of message classes that the server does not use."""

    def __init_subclass__(cls, **_: Any) -> None:
        pass


class Stub(types.ModuleType):
    """A module that has every name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Those two end up in a class statement and in a pydantic model.
        return {"Struct": Struct, "EngineId": str}.get(name) or MagicMock(name=name)


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds the real modules in the wheel, and makes up the stubs."""

    def __init__(self, wheel: Path) -> None:
        self.wheel = wheel
        self.stubs: list[str] = []

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in REAL:
            return zipimport.zipimporter(str(self.wheel.joinpath(*fullname.split(".")[:-1]))).find_spec(fullname)
        if fullname.partition(".")[0] in STUBBED:
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        self.stubs.append(spec.name)
        return Stub(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def start(wheel: Path, port: int) -> object:
    if wheel.name.startswith("vllm-"):
        server = importlib.import_module(VLLM_SERVER).MooncakeBootstrapServer(HOST, port)
        server.start()
        return server
    return importlib.import_module(SGLANG_SERVER).CommonKVBootstrapServer(HOST, port)


def main() -> None:
    wheel, port = Path(sys.argv[1]).resolve(), int(sys.argv[2])
    importer = Importer(wheel)
    sys.meta_path.insert(0, importer)
    server = start(wheel, port)
    print(f"{type(server).__name__} runs with stubs for:", *sorted(importer.stubs), flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
