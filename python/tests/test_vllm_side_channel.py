"""Answering NIXL's handshake from the registry's payloads, with stand-ins for the socket and for msgpack."""

import contextlib
import pickle
import time
from types import SimpleNamespace

import pytest

from kvregistry.plugins.vllm.nixl.side_channel import SideChannel

CODEC = SimpleNamespace(encode=pickle.dumps, decode=pickle.loads)
AHEAD = 1000.0


class StandInPeer:
    """Its clock is AHEAD of ours."""

    def __init__(self):
        self.asked = []

    def send(self, question):
        self.asked.append(CODEC.decode(question)[2])

    def recv_multipart(self):
        return [b"live-%d" % self.asked[-1], CODEC.encode(time.perf_counter() + AHEAD)]


@pytest.mark.parametrize(
    ("held", "ask_once", "asked"),
    [
        ([b"live-0", b"live-1", b"live-2"], False, []),
        ([b"live-0", b"live-1", b"live-2"], True, [0]),
        ([b"live-0", b"live-1"], True, [0, 2]),
        ([b"old-0", b"old-1", b"old-2"], True, [0, 1, 2]),
        ([], False, [0, 1, 2]),
    ],
    ids=["all held", "the clock is needed", "a rank is lacking", "the registry is behind", "unknown peer"],
)
def test_the_peer_is_asked_only_for_what_the_registry_cannot_answer(held, ask_once, asked):
    peer = StandInPeer()
    channel = SideChannel(lambda: contextlib.nullcontext(peer), CODEC)
    with channel.answering({(0, rank): payload for rank, payload in enumerate(held)}, ask_once), channel() as socket:
        for rank in range(3):
            socket.send(CODEC.encode((b"get_meta_msg", 0, rank)))
            payload, clock = socket.recv_multipart()
            assert payload == b"live-%d" % rank
            assert (CODEC.decode(clock) - time.perf_counter() > AHEAD / 2) is bool(asked)
    assert peer.asked == asked
    with channel() as socket:
        assert socket is peer
