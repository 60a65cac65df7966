"""The two legs of a request. It mirrors the Go package plan, and shared vectors keep the two identical."""

import copy
import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from ._pair import Pair
from ._tables import Subject
from .engine import HostPort, Replica, Summary
from .errors import Down, Incompatible, Invalid, NotRoutable
from .pairing import judge
from .replies import Leg, Transfer

_PARAMS = "kv_transfer_params"
_MAX_ROOM = (1 << 53) - 1  # exact in both int64 and float64


def transfer(
    producer: Summary,
    consumer: Summary,
    *,
    producer_dp: int | None = None,
    consumer_dp: int | None = None,
    callback_url: str | None = None,
    randbytes: Callable[[int], bytes] = os.urandom,
) -> Transfer:
    """Routes one request through two engines, as the server would but without it. A doubtful pair gets legs.

    A DP rank is local to its engine, and None picks one at random. callback_url is where an ascend-layerwise consumer
    calls the router back. Raises the first that applies of Down, NotRoutable, Incompatible and Invalid.
    """
    sides = (("producer", producer), ("consumer", consumer))
    for side, engine in sides:
        if engine.state == "down":
            down = Down(f"the {side} {engine.name} is down ({engine.reason}): pick another engine")
            down.reason = engine.reason
            raise down
    for side, engine in sides:
        if engine.state != "ready":
            raise NotRoutable(f"the {side} {engine.name} is {engine.state}: pick a ready engine")
    pair = judge(producer, consumer)
    _check_engine_ids(pair, producer, consumer)
    if pair.fails or pair.name not in _ROUTES:
        what = "the engines cannot pair" if pair.fails else "the engines may pair, but their links are not known"
        incompatible = Incompatible(f"{what}: " + ". ".join(reason.detail for reason in pair.reasons))
        incompatible.reasons = tuple(pair.reasons)
        raise incompatible

    random = randbytes(32)
    producer_dp = _pick_dp("producer", producer, producer_dp, random[16:20])
    consumer_dp = _pick_dp("consumer", consumer, consumer_dp, random[20:24])
    request = _Request(
        pair.name, _LegBuilder(producer, producer_dp), _LegBuilder(consumer, consumer_dp), random, callback_url or ""
    )
    _ROUTES[pair.name](request)
    return Transfer(
        transfer_id=request.id, order=request.order, producer=request.producer.leg(), consumer=request.consumer.leg()
    )


def apply_leg(leg: Leg, request: Mapping[str, Any], other_reply: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns the JSON body to send on a leg, which shares nothing with the arguments.

    It drops the fields in remove, merges body, then merges the fields in forward that other_reply has. Two objects
    merge key by key, and any other value, None included, replaces.
    """
    body = _merge({}, {key: value for key, value in request.items() if key not in leg.remove})
    forwarded = {key: other_reply[key] for key in leg.forward if other_reply and key in other_reply}
    return _merge(_merge(body, leg.body), forwarded)


def _check_engine_ids(p: Pair, producer: Summary, consumer: Summary) -> None:
    """Checks the connectors that assert that a peer's id is not their own."""
    if producer.name == consumer.name or not (p.uses_nixl or p.uses_ascend):
        return
    own = {replica.engine_id for replica in consumer.replicas}
    shared = next((r.engine_id for r in producer.replicas if r.engine_id and r.engine_id in own), "")
    if shared:
        p.fail("engine_id_conflict", Subject("engine_id", shared, shared), f"{p.name} refuses a peer with its own id")


def _merge(base: dict[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in patch.items():
        if isinstance(value, Mapping):
            base[key] = _merge(base[key] if isinstance(base.get(key), dict) else {}, value)
        else:
            base[key] = copy.deepcopy(value)
    return base


def _pick_dp(side: str, engine: Summary, chosen: int | None, random: bytes) -> int:
    size = engine.parallel.dp
    if chosen is None:
        return int.from_bytes(random, "big") % size
    if not 0 <= chosen < size:
        raise Invalid(f"{side}_dp is {chosen}: {engine.name} has the local DP ranks 0 to {size - 1}")
    return chosen


class _LegBuilder:
    """A leg that a connector is filling in."""

    def __init__(self, engine: Summary, local_dp: int) -> None:
        self.engine = engine
        self.dp = local_dp + engine.parallel.dp_offset
        self.replica = next((r for r in engine.replicas if r.dp == local_dp), Replica(dp=local_dp, host=""))
        self.headers: dict[str, str] = {}
        self.body: dict[str, Any] = {}
        self.remove: tuple[str, ...] = ()
        self.forward: tuple[str, ...] = ()

    def leg(self) -> Leg:
        return Leg(
            name=self.engine.name,
            boot_id=self.engine.boot_id,
            endpoint=self.engine.endpoint,
            dp=self.dp,
            headers=self.headers,
            body=self.body,
            remove=self.remove,
            forward=self.forward,
        )


class _Request:
    def __init__(
        self, connector: str, producer: _LegBuilder, consumer: _LegBuilder, random: bytes, callback_url: str
    ) -> None:
        self.connector, self.producer, self.consumer = connector, producer, consumer
        self.random, self.callback_url = random, callback_url
        self.id = self.order = ""

    def missing_error(self, what: str) -> Invalid:
        engine = self.producer.engine
        return Invalid(f"the producer {engine.name} registered no {what}, which a {self.connector} consumer needs")

    def engine_id(self) -> str:
        if not self.producer.replica.engine_id:
            raise self.missing_error("engine_id")
        return self.producer.replica.engine_id

    def side_channel(self) -> dict[str, Any]:
        replica = self.producer.replica
        if "side_channel" not in replica.ports:
            raise self.missing_error("port named side_channel")
        return {"remote_host": replica.host, "remote_port": replica.ports["side_channel"]}

    def bootstrap(self) -> HostPort:
        if self.producer.engine.bootstrap is None:
            raise self.missing_error("bootstrap")
        return self.producer.engine.bootstrap

    def vllm(self, id_prefix: str, order: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sets what the legs of all vLLM connectors share, and returns the kv_transfer_params of each."""
        self.id, self.order = f"{id_prefix}{uuid.UUID(bytes=self.random[:16], version=4)}", order
        for leg in (self.producer, self.consumer):
            leg.headers = {"X-Request-Id": self.id, "X-data-parallel-rank": str(leg.dp)}
        prefill = {"do_remote_decode": True, "do_remote_prefill": False}
        decode = {"do_remote_decode": False, "do_remote_prefill": True}
        # The prefill must end on its length limit, or some connectors drop its blocks.
        limits = {"max_tokens": 1, "max_output_tokens": 1, "ignore_eos": True}
        self.producer.body = {_PARAMS: prefill, **limits, "stream": False}
        # Each of these would override or contradict the body.
        self.producer.remove = ("max_completion_tokens", "min_tokens", "stop", "stop_token_ids", "stream_options")
        self.consumer.body = {_PARAMS: decode}
        return prefill, decode

    def mask_stop_tokens(self) -> None:
        """For the connectors that drop a stopped prefill's blocks. It covers the server's own stop tokens too."""
        self.producer.body["min_tokens"] = 1
        self.producer.remove = tuple(field for field in self.producer.remove if field != "min_tokens")

    def forward_producer(self, decode: dict[str, Any]) -> None:
        """Names the producer as far as it is known, and passes on its reply, which overrides those fields."""
        if self.producer.replica.engine_id:
            decode["remote_engine_id"] = self.engine_id()
        if "side_channel" in self.producer.replica.ports:
            decode.update(self.side_channel())
        self.consumer.forward = (_PARAMS,)


def _generic(r: _Request) -> None:
    prefill, decode = r.vllm("xfer-", "sequential")
    prefill["transfer_id"] = decode["transfer_id"] = r.id
    r.forward_producer(decode)


def _nixl(r: _Request) -> None:
    prefill, decode = r.vllm("xfer-", "sequential")
    prefill.update(remote_engine_id=None, remote_block_ids=None, remote_host=None, remote_port=None)
    r.forward_producer(decode)


def _nixl_push(r: _Request) -> None:
    prefill, decode = r.vllm("xfer-", "concurrent")
    prefill["transfer_id"] = decode["transfer_id"] = r.id
    sizes = r.producer.engine.parallel
    decode["remote_engine_id"] = r.engine_id()
    decode.update(r.side_channel(), remote_request_id=r.id, tp_size=sizes.tp, pp_size=sizes.pp)


def _mooncake(r: _Request) -> None:
    prefill, decode = r.vllm("xfer-", "concurrent")
    r.mask_stop_tokens()
    prefill["transfer_id"] = decode["transfer_id"] = r.id
    decode["remote_engine_id"] = r.engine_id()
    server = r.bootstrap()
    host = f"[{server.host}]" if ":" in server.host else server.host
    decode["remote_bootstrap_addr"] = f"http://{host}:{server.port}"


def _flagcx(r: _Request) -> None:
    prefill, decode = r.vllm("fgx-", "concurrent")
    r.mask_stop_tokens()
    prefill["transfer_id"] = decode["transfer_id"] = r.id
    decode.update(r.side_channel(), remote_tp_size=r.producer.engine.parallel.tp)


def _ascend(r: _Request) -> None:
    _nixl(r)
    r.mask_stop_tokens()


def _ascend_layerwise(r: _Request) -> None:
    if not re.fullmatch(r"(?i:https?)://[^\x00-\x20/?#]+([/?#][^\x00-\x1f]*)?", r.callback_url):
        raise Invalid(
            "callback_url must be an http or https URL: "
            "an ascend-layerwise consumer posts its blocks there, for the router to pass to the producer"
        )
    _, decode = r.vllm("xfer-", "consumer_first")
    decode["metaserver"] = r.callback_url
    r.producer.forward = (_PARAMS,)


def _sglang(r: _Request) -> None:
    server = r.bootstrap()
    # Older decoders learn the producer's DP rank only from room % dp_size.
    dp, size = r.producer.dp, r.producer.engine.parallel.dp
    room = (1 + int.from_bytes(r.random[24:], "big") % ((_MAX_ROOM - dp) // size)) * size + dp
    r.id, r.order = str(room), "concurrent"
    for leg in (r.producer, r.consumer):
        leg.body.update(
            bootstrap_host=server.host, bootstrap_port=server.port, bootstrap_room=room, routed_dp_rank=leg.dp
        )
    r.consumer.body["disagg_prefill_dp_rank"] = dp


_ROUTES: dict[str, Callable[[_Request], None]] = {
    "generic": _generic,
    "nixl": _nixl,
    "nixl-push": _nixl_push,
    "mooncake": _mooncake,
    "mooncake-pull": _mooncake,
    "flagcx": _flagcx,
    "ascend": _ascend,
    "ascend-layerwise": _ascend_layerwise,
    "ascend-hybrid": _ascend,
    "sglang": _sglang,
}
