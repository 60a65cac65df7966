"""Settings from files that are read again when they change. testdata/client-files.json has the formats' cases.

No error quotes a file, as even the one for servers may hold a token by mistake.
"""

import codecs
import contextlib
import ipaddress
import logging
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from .errors import Invalid

T = TypeVar("T")
# A file's bytes, or as text why it cannot be read.
Content = bytes | str

_log = logging.getLogger("kvregistry")

_POLL_SECONDS = 1.0
# How long a changed file must be left alone, as half of a URL or a list is valid too.
_QUIET_SECONDS = 1.0
_MAX_BYTES = 64 << 20
_TOKEN_PREFIX = "kvr_"
_CUT_TOKEN = re.compile(rf"k|kv|kvr|{_TOKEN_PREFIX}[a-z2-7]{{0,25}}")
_SERVER = re.compile(r"(?i:https?://)?(?:[\w.-]+|\[([0-9A-Fa-f:.]+)\])(?::(\d{1,5}))?(?:/[\w.~/-]*)?", re.ASCII)


class Reloaded(Generic[T]):
    """The last good value of some files. It takes no lock and has no thread, so a forked child may use it."""

    def __init__(self, what: str, paths: Sequence[str], parse: Callable[[list[Content]], T], quiet: float = 0) -> None:
        self._what, self._parse, self._quiet = what, parse, quiet
        self._paths = [os.path.abspath(path) for path in paths]
        self._used = self._read()
        self._value = parse(self._used)
        self._seen, self._seen_at = self._used, 0.0
        self._polled_at = time.monotonic()
        self._complaint = ""

    def get(self) -> T:
        """Polls, but at most once a second."""
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return self._value
        self._polled_at = time.monotonic()
        return self.poll()

    def poll(self) -> T:
        if any(is_pipe(path) for path in self._paths):
            return self._value
        files = self._read()
        if files != self._seen:
            self._seen, self._seen_at = files, time.monotonic()
        if files == self._used:
            self._complaint = ""
        elif self._is_quiet():
            self._use(files)
        return self._value

    def _use(self, files: list[Content]) -> None:
        try:
            self._value = self._parse(files)
        except Invalid as error:
            if error.detail != self._complaint:
                self._complaint = error.detail
                _log.warning("keeping the previous %s: %s", self._what, error.detail)
            return
        self._used, self._complaint = files, ""
        _log.info("reloaded the %s", self._what)

    def _is_quiet(self) -> bool:
        """Goes by the files' times, or else by its own polls, as a file server's clock may be ahead."""
        with contextlib.suppress(OSError):
            if all(time.time() - os.stat(path).st_mtime >= self._quiet for path in self._paths):
                return True
        return time.monotonic() - self._seen_at >= self._quiet

    def _read(self) -> list[Content]:
        return [_read(path) for path in self._paths]


def is_pipe(path: str) -> bool:
    """Tells whether the path can be read only once, as that of a shell's <(...) can."""
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False


def _read(path: str) -> Content:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        return str(error.strerror)
    return data if len(data) <= _MAX_BYTES else f"it is over {_MAX_BYTES} bytes"


def token(path: str) -> Reloaded[str]:
    return _one_file("token", path, _parse_token)


def servers(path: str) -> Reloaded[list[str]]:
    return _one_file("servers", path, _parse_servers)


def _one_file(what: str, path: str, parse: Callable[[list[str]], T]) -> Reloaded[T]:
    def parse_content(files: list[Content]) -> T:
        try:
            if isinstance(files[0], str):
                raise ValueError(files[0])
            return parse(_lines(files[0]))
        except ValueError as error:
            raise Invalid(f"reading the {what} in {path}: {error}") from None

    return Reloaded(what, [path], parse_content, _QUIET_SECONDS)


def _lines(data: bytes) -> list[str]:
    """Returns every line, without its comment and the blanks around it. Windows PowerShell writes UTF-16."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and len(data) % 2 == 0
    text = data.decode("utf-16" if utf16 else "utf-8", errors="replace").replace("\u00a0", " ")
    lines = (line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text))
    return [re.sub(r"(^|[ \t])#.*", "", line).strip(" \t") for line in lines]


def _parse_token(lines: list[str]) -> str:
    found = ""
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        if found:
            raise ValueError(f"line {number} is a second token: want one")
        if re.search(r"""[^!-~]|["',;]|^KVREGISTRY_""", line):
            raise ValueError(f"line {number} is not a token: want it alone, with no name, quotes or spaces")
        if _CUT_TOKEN.fullmatch(line):
            raise ValueError(f"line {number} is only the start of a token")
        found = line
    if not found:
        raise ValueError("the file has no token")
    return found


def _parse_servers(lines: list[str]) -> list[str]:
    urls = []
    for number, line in enumerate(lines, 1):
        for given in re.findall(r"[^,; \t]+", line):
            if not _is_server(given):
                raise ValueError(f"line {number} has something other than a URL such as http://127.0.0.1:7600")
            scheme, _, rest = given.rpartition("://")
            urls.append(f"{scheme.lower() or 'http'}://{rest.rstrip('/')}")
    if not urls:
        raise ValueError("the file has no server")
    return list(dict.fromkeys(urls))


def _is_server(given: str) -> bool:
    """Refuses a token, which would otherwise pass for a host and be sent to DNS, and the dash of a YAML list."""
    match = _SERVER.fullmatch(given)
    if not match or given.startswith((_TOKEN_PREFIX, "-")):
        return False
    try:
        if match[1]:
            ipaddress.IPv6Address(match[1])
    except ValueError:
        return False
    return not match[2] or 1 <= int(match[2]) <= 65535
