"""The entry point in sglang.srt.plugins, which SGLang calls in each of its processes. It extends the Mooncake backend.

rank     attaches to each KV manager that a scheduler builds, and publishes it
spec     the spec and the worker that a manager declares
decode   a decode rank's prefills
prefill  a prefill rank's decoders
ending   tells when the process of an ended boot is gone
"""

from .. import activate


def register() -> None:
    if not activate():
        return
    import sglang

    from ..core import hooks, versions

    what = f"SGLang {sglang.__version__}"
    with hooks.or_stock(what) as changes:
        versions.require("sglang")
        from . import rank

        rank.install(what, changes)
