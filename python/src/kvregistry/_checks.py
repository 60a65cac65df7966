"""Checks of the arguments that several classes take."""

import os
import re
import uuid

from .errors import Invalid

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def check_name(field: str, name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Invalid(
            f"{field} is {name!r}: want 1 to 128 letters, digits, '.', '_' or '-', starting with a letter or digit"
        )
    return name


def check_seconds(field: str, seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds <= 86400:
        raise Invalid(f"{field} is {seconds!r}: want a number of seconds above 0, and at most a day")
    return seconds


def resolve_boot_id(given: str | None) -> str:
    text = str(given or os.environ.get("KVREGISTRY_BOOT_ID", "")).strip()
    try:
        return str(uuid.UUID(text) if text else uuid.uuid4())
    except ValueError:
        raise Invalid(f"{'boot_id' if given else 'KVREGISTRY_BOOT_ID'} is {text!r}: want a UUID") from None
