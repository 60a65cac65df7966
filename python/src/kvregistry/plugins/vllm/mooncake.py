"""The plug-in for vLLM's MooncakeConnector. A decode rank calls the prefill ranks, which then write to it."""

import asyncio
import ipaddress
import logging
import sys
from typing import Any

from ...engine import HostPort, Rank, Worker
from ..core.hooks import Hooks, require
from ..core.peers import Gone, Peer, PeerRefused, address
from .rank import Callers, RankPlugin, session_key

_log = logging.getLogger("kvregistry")

_MODULE = Hooks(methods={"get_mooncake_bootstrap_addr": ("vllm_config",)})
_WORKER = Hooks(
    attributes=(
        "is_kv_producer",
        "is_kv_consumer",
        "engine_id",
        "hostname",
        "rpc_port",
        "side_channel_port",
        "pp_rank",
        "tp_rank",
        "kv_caches_base_addr",
        "block_len_per_layer",
    )
)
_DECODE = Hooks(
    methods={
        "_start_load_kv": ("reqs_to_recv",),
        "handle_new_engine_id": ("remote_engine_id", "pull_metas"),
        "receive_kv": ("remote_engine_id", "pull_metas"),
        "_handle_failed_recv": ("pull_metas", "req_ids", "reason"),
    },
    attributes=("receiver_loop", "transfer_topo", "_remote_agents", "_tp_size", "_acked_layout_peers"),
)
_PREFILL = Hooks(
    methods={"send_kv_to_decode": ("identity", "sock", "meta"), "_send_blocks": ("remote_session",)},
    attributes=("sender_loop", "_layout_by_peer", "_prepared_transfer_regions"),
)


class MooncakePlugin(RankPlugin):
    """Each side's caches belong to its event loop. A transfer keeps its own copy, so a drop need not wait for it."""

    connector = "mooncake"
    transfer_mode = "request"

    def check_hooks(self) -> None:
        self._module = sys.modules[type(self.worker).__module__]
        require(self._module, _MODULE)
        require(self.worker, _WORKER)
        if not self.worker.is_kv_producer:
            require(self.worker, _DECODE)
        if not self.worker.is_kv_consumer:
            require(self.worker, _PREFILL)

    def layout(self) -> str:
        return self.worker.vllm_config.cache_config.kv_cache_layout or ""

    def bootstrap(self) -> HostPort | None:
        if self.worker.is_kv_consumer:
            return None
        host, port = self._module.get_mooncake_bootstrap_addr(self.worker.vllm_config)
        # Ranks on one node reach the server by loopback, but it listens on every interface.
        return HostPort(self.worker.hostname if _is_loopback(host) else host, port)

    def record(self) -> Worker:
        worker = self.worker
        return Worker(
            rank=Rank(pp=worker.pp_rank, tp=worker.tp_rank),
            host=worker.hostname,
            ports={"rpc": worker.rpc_port} | ({} if worker.is_kv_consumer else {"zmq": worker.side_channel_port}),
            engine_id=worker.engine_id,
            kv_base_addrs=tuple(worker.kv_caches_base_addr),
            block_lens=tuple(worker.block_len_per_layer),
        )

    def follow_peers(self) -> None:
        worker = self.worker
        if not worker.is_kv_producer:
            self._prefills = self.follow(
                "consumer",
                "engine_id",
                drop=lambda gone: worker.receiver_loop.call_soon_threadsafe(self._forget_prefill, gone.key),
                connect=lambda peer: worker.receiver_loop.call_soon_threadsafe(self._remember_prefill, peer),
            )
            self.changes.wrap(worker, "_start_load_kv", self._start_loads)
            self.changes.wrap(worker, "handle_new_engine_id", self._meet_prefill)
        if not worker.is_kv_consumer:
            decodes = self.follow(
                "producer", "rpc", drop=lambda gone: worker.sender_loop.call_soon_threadsafe(self._forget_decode, gone)
            )
            self._callers = Callers(decodes)
            self.changes.wrap(worker, "send_kv_to_decode", self._answer_decode)
            self.changes.wrap(worker, "_send_blocks", self._write_blocks)

    async def _start_loads(self, stock: Any, reqs_to_recv: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        allowed = {}
        for engine_id, pulls in reqs_to_recv.items():
            try:
                self._prefills.check(engine_id)
                allowed[engine_id] = pulls
            except PeerRefused as refusal:
                self.worker._handle_failed_recv(pulls, list(pulls), str(refusal))
        await stock(allowed, *args, **kwargs)

    async def _meet_prefill(self, stock: Any, remote_engine_id: str, pull_metas: dict[str, Any]) -> None:
        worker = self.worker
        # A size without addresses means that the worker has lost its connection to those that we would give again.
        if remote_engine_id not in worker._tp_size:
            release = self._prefills.hold(remote_engine_id)
            try:
                peer = await asyncio.to_thread(self._prefills.fetch, remote_engine_id)
                if peer is not None:
                    self._remember_prefill(peer)
            except PeerRefused as refusal:
                worker._handle_failed_recv(pull_metas, list(pull_metas), str(refusal))
                return
            finally:
                release()
        if remote_engine_id in worker._remote_agents:
            worker.receive_kv(remote_engine_id, pull_metas)
        else:
            await stock(remote_engine_id, pull_metas)

    def _remember_prefill(self, peer: Peer) -> None:
        by_rank: dict[int, dict[int, str]] = {}
        for linked in peer.workers:
            if "zmq" in linked.ports:
                path = f"tcp://{address(linked.host, linked.ports['zmq'])}"
                by_rank.setdefault(linked.rank.tp, {})[linked.rank.pp] = path
        tp_size = peer.engine.parallel.tp
        if by_rank.keys() >= set(self.worker.transfer_topo.handshake_target_ranks(tp_size)):
            self.worker._remote_agents[peer.key] = by_rank
            self.worker._tp_size[peer.key] = tp_size

    def _forget_prefill(self, engine_id: str) -> None:
        self.worker._tp_size.pop(engine_id, None)
        for by_stage in self.worker._remote_agents.pop(engine_id, {}).values():
            self.worker._acked_layout_peers.difference_update(by_stage.values())

    async def _answer_decode(self, stock: Any, identity: bytes, sock: Any, meta: Any, *args: Any) -> None:
        # The worker sends an exception's text back to the decode rank.
        self._callers.heard(address(meta.remote_hostname, meta.remote_port))
        await stock(identity, sock, meta, *args)

    def _write_blocks(self, stock: Any, remote_session: str, *args: Any, **kwargs: Any) -> Any:
        """Returns why the write failed, or None."""
        try:
            self._callers.check(session_key(remote_session))
        except PeerRefused as refusal:
            _log.warning("%s", refusal)
            return str(refusal)
        return stock(remote_session, *args, **kwargs)

    def _forget_decode(self, gone: Gone) -> None:
        for layouts in (self.worker._layout_by_peer, self.worker._prepared_transfer_regions):
            for key in [key for key in layouts if address(*key[:2]) == gone.key]:
                del layouts[key]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


extend = MooncakePlugin.extend
