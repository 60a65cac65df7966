"""The settings that a connector's handshake compares. It mirrors the Go package plan."""

from collections.abc import Callable

from ._pair import Pair, differ

_DTYPES = {
    "auto": "",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp8": "fp8_e4m3",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}


def canonical_dtype(dtype: str) -> str:
    """Gives the same string for two spellings of one dtype, and "" for "auto", which names none."""
    dtype = dtype.strip(" ").lower().removeprefix("torch.")
    return _DTYPES.get(dtype, dtype)


def skips_hash(p: Pair) -> bool:
    handshaker = p.producer if p.name == "nixl-push" else p.consumer
    return p.uses_nixl() and "skip_compat_hash" in handshaker.features


def _settings(p: Pair) -> dict[str, Callable[[str], str]]:
    """Returns the fields of kv that are compared, each with the form in which it is."""
    if p.name == "sglang":
        return {"dtype_setting": str, "transfer_backend": str, "draft": str.lower}
    if not p.uses_nixl() or skips_hash(p) or "" != p.producer.kv.hash == p.consumer.kv.hash:
        return {}
    return {
        "dtype_setting": str,
        "engine_version": str,
        "model_path": str,
        "model_dtype": canonical_dtype,
        "attention_backend": str.lower,
        "draft": str.lower,
    }


def check_settings(p: Pair) -> None:
    a, b = p.producer.kv, p.consumer.kv
    settings = _settings(p)
    for name, canonical in settings.items():
        x, y = getattr(a, name), getattr(b, name)
        if differ(canonical(x), canonical(y)):
            p.refuse("kv_mismatch", f"kv.{name}", x, y, f"{p.name}'s handshake needs them equal")
    if not settings or p.only_known or a.dtype_setting or b.dtype_setting:
        return
    # The engine's flag takes both spellings, so kv.dtype may well be the text that it compares.
    if {a.dtype, b.dtype} == ({"bf16", "bfloat16"} if p.name == "sglang" else {"fp8", "fp8_e4m3"}):
        rule = f"{p.name} compares --kv-cache-dtype as text, so spell it alike or give kv.dtype_setting"
        p.refuse("kv_mismatch", "kv.dtype", a.dtype, b.dtype, rule)
