"""Answers vLLM's own handshake from the registry, so that all of its checks still run on what it is given."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

_log = logging.getLogger("kvregistry")

Payloads = Mapping[tuple[int, int], bytes]
"""What the side channel would send for each stage and rank."""


class SideChannel:
    """Takes the place of zmq_ctx in the module of vLLM's NIXL worker. Outside answering() it is the stock one."""

    def __init__(self, stock: Callable[..., Any], msgpack: Any) -> None:
        self._stock = stock
        self._msgpack = msgpack
        self._thread = threading.local()

    @classmethod
    def install(cls, module: ModuleType, msgpack: Any) -> "SideChannel":
        stock = vars(module)["zmq_ctx"]
        channel = vars(module)["zmq_ctx"] = stock if isinstance(stock, cls) else cls(stock, msgpack)
        return channel

    @contextlib.contextmanager
    def answering(self, payloads: Payloads, ask_once: bool) -> Iterator["Answers"]:
        """Gives the payloads to this thread's handshake. With ask_once, its first question still goes to the peer."""
        answers = self._thread.answers = Answers(payloads, ask_once, self._msgpack)
        try:
            yield answers
        finally:
            self._thread.answers = None

    @contextlib.contextmanager
    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        answers = getattr(self._thread, "answers", None)
        with contextlib.ExitStack() as stack:
            if answers is None:
                yield stack.enter_context(self._stock(*args, **kwargs))
            else:
                answers.dial = lambda: stack.enter_context(self._stock(*args, **kwargs))
                yield answers


class Answers:
    """A REQ socket that dials only for what the registry cannot answer.

    The peer's own reply has its clock, which no registry can give, and shows whether the payloads are current.
    """

    dial: Callable[[], Any]

    def __init__(self, payloads: Payloads, ask_once: bool, msgpack: Any) -> None:
        self.from_registry = self.from_peer = 0
        self._payloads = payloads
        self._msgpack = msgpack
        self._clock_offset = None if ask_once else 0.0
        self._options: list[tuple[Any, ...]] = []
        self._socket: Any = None
        self._question = b""

    def setsockopt(self, *option: Any) -> None:
        self._options.append(option)

    def send(self, question: bytes) -> None:
        self._question = question

    def recv_multipart(self) -> list[bytes]:
        _, *rank = self._msgpack.decode(self._question)
        payload = self._payloads.get(tuple(rank))
        if payload is not None and self._clock_offset is not None:
            self.from_registry += 1
            return [payload, self._msgpack.encode(time.perf_counter() + self._clock_offset)]
        self.from_peer += 1
        reply = self._ask_peer()
        if payload is not None and reply[0] != payload:
            _log.info("kvregistry is behind on a peer's memory, so the side channel is used")
            self._payloads = {}
        return reply

    def _ask_peer(self) -> list[bytes]:
        if self._socket is None:
            self._socket = self.dial()
        for option in self._options:
            self._socket.setsockopt(*option)
        sent = time.perf_counter()
        self._socket.send(self._question)
        reply: list[bytes] = self._socket.recv_multipart()
        self._clock_offset = self._msgpack.decode(reply[1]) - (sent + time.perf_counter()) / 2
        return reply
