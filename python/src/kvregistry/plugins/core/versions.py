"""The upstream releases on which each plug-in's tests have run. On any other, the plug-in changes nothing.

The make targets take their versions from here, and CONTRIBUTING.md says how to add one.
"""

import importlib.metadata
import sys
from collections.abc import Mapping

from .. import switch

_ASCEND = {"vllm": ("0.35.0",), "vllm-ascend": ("0.35.0rc1",)}

TESTED: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "nixl": {"vllm": ("0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0")},
    "mooncake": {"vllm": ("0.35.0", "0.36.0")},
    "ascend": _ASCEND,
    "ascend_layerwise": _ASCEND,
    # FlagCX's connector has no package. This is the vLLM of the commit that was checked, ae876289cfea.
    "flagcx": {"vllm": ("0.24.0",)},
    "sglang": {"sglang": ("1.0.1",)},
}


class Untested(RuntimeError):
    """No test has run a plug-in on the installed release."""


def require(plugin: str) -> None:
    """Raises Untested unless the plug-in has run on the installed releases, or KVREGISTRY_PLUGINS is force."""
    for package, tested in TESTED[plugin].items():
        _require(package, tested)


def require_any(package: str) -> None:
    """Raises Untested unless some plug-in has run on the package's installed release."""
    _require(package, tuple(sorted({version for row in TESTED.values() for version in row.get(package, ())})))


def _require(package: str, tested: tuple[str, ...]) -> None:
    # An engine's own module has the version also where its distribution has another name, as a vendor's build may.
    version = sys.modules[package].__version__ if package in sys.modules else importlib.metadata.version(package)
    if version.partition("+")[0] not in tested and switch() != "force":
        raise Untested(
            f"it was tested with {package} {', '.join(tested)}, not {version}. "
            "Upgrade kvregistry, or set KVREGISTRY_PLUGINS=force"
        )
