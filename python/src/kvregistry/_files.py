"""Settings from files that are read again when they change. testdata/client-files.json has the formats' cases.

No error quotes a file, as even the one for servers may hold a token by mistake.
"""

import contextlib
import ipaddress
import itertools
import json
import logging
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from .errors import Invalid

T = TypeVar("T")
# A file's bytes, or as text why it cannot be read.
Content = bytes | str

_log = logging.getLogger("kvregistry")

_POLL_SECONDS = 1.0
# How long a changed file must be left alone, as half of a URL or a list is valid too.
_QUIET_SECONDS = 1.0
_MAX_BYTES = 64 << 20
_WANT_URL = "a URL such as http://127.0.0.1:7600"
# A word also ends at a pasted no-break space, and at the byte order mark of a file that was appended.
_WORD = re.compile("[^ \t\r\n,;\u00a0\ufeff]+")
_NOT_IN_TOKEN = re.compile(r"""[^!-~]|["']|^KVREGISTRY_""")
_CUT_TOKEN = re.compile(r"k|kv|kvr|kvr_[a-z2-7]{0,25}")
_SERVER_URL = re.compile(
    r"(?i:(https?)://)?(\w[\w.-]*|\[([0-9A-Fa-f:.]+)(?:%[\w.-]+)?\])(:\d{1,5})?(/[\w.~/:%+=-]*)?", re.ASCII
)


class _Word(NamedTuple):
    text: str
    line: int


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


def _one_file(what: str, path: str, parse: Callable[[list[_Word]], T]) -> Reloaded[T]:
    def parse_content(files: list[Content]) -> T:
        try:
            if isinstance(files[0], str):
                raise ValueError(files[0])
            return parse(_words(files[0]))
        except ValueError as error:
            raise Invalid(f"reading the {what} in {path}: {error}") from None

    return Reloaded(what, [path], parse_content, _QUIET_SECONDS)


def _words(data: bytes) -> list[_Word]:
    """Decodes a file, drops its comments and splits the rest."""
    lines = re.split(r"\r\n|\r|\n", data.decode(json.detect_encoding(data), errors="replace"))
    return [
        _Word(text, number)
        for number, line in enumerate(lines, 1)
        for text in itertools.takewhile(lambda text: text[0] != "#", _WORD.findall(line))
    ]


def _parse_token(words: list[_Word]) -> str:
    if not words:
        raise ValueError("the file has no token")
    for i, (text, line) in enumerate(words):
        if i > 0 or _NOT_IN_TOKEN.search(text):
            raise ValueError(f"line {line} has more than the token: want one token, with no name or quotes")
    if _CUT_TOKEN.fullmatch(text):
        raise ValueError(f"line {line} is only the start of a token")
    return text


def _parse_servers(words: list[_Word]) -> list[str]:
    if not words:
        raise ValueError("the file has no server")
    for text, line in words:
        if not _parse_url(text):
            raise ValueError(f"line {line} has something other than {_WANT_URL}")
    return list(dict.fromkeys(_parse_url(word.text) for word in words))


def parse_servers(text: str) -> list[str]:
    """Reads the value of an argument or a variable. Unlike a file's, its errors quote the URL."""
    if "@" in text:
        raise Invalid("a server has credentials in its URL: use a token instead")
    words = _WORD.findall(text)
    if not words:
        raise Invalid(f"the list of servers is {json.dumps(text)}: want {_WANT_URL}")
    for given in words:
        if not _parse_url(given):
            raise Invalid(f"the server is {json.dumps(given)}: want {_WANT_URL}")
    return list(dict.fromkeys(map(_parse_url, words)))


def _parse_url(given: str) -> str:
    """Returns a server's canonical URL, or "". It refuses a token, which would pass for a host and be sent to DNS."""
    match = _SERVER_URL.fullmatch(given)
    if not match or given.startswith("kvr_"):
        return ""
    scheme, host, ipv6, port, path = match.groups("")
    try:
        ipaddress.IPv6Address(ipv6 or "::")
    except ValueError:
        return ""
    if port and not 1 <= int(port[1:]) <= 65535:
        return ""
    return f"{scheme.lower() or 'http'}://{host}{port}{path.rstrip('/')}"
