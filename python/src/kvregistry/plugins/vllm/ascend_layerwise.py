"""The plug-in for vllm-ascend's MooncakeLayerwiseConnector. A prefill rank writes each layer as it is computed, and
only it keeps anything of its peers.
"""

import copy
import dataclasses
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from vllm.distributed import get_pp_group

from ...engine import Rank, Worker
from ..core.hooks import Hooks, require
from ..core.peers import Gone, Peer, PeerRefused
from .rank import RankPlugin

_log = logging.getLogger("kvregistry")

_WORKER = Hooks(
    attributes=(
        "engine_id",
        "side_channel_host",
        "handshake_port",
        "te_rpc_port",
        "tp_rank",
        "pcp_rank",
        "layer_metadata",
        "kv_send_layer_thread",
        "kv_recv_layer_thread",
    )
)
_PREFILL = Hooks(
    methods={
        "prepare_layerwise_step": ("metadata",),
        "update_decoder_info": ("req_id", "req_meta"),
        "send_done_send_signal": ("req_id", "req_meta", "group_idx", "trans_flag"),
    },
    attributes=(
        "decoder",
        "pd_head_ratio",
        "remote_layer_metadata",
        "remote_te_port",
        "remote_poller",
        "remote_sockets",
    ),
)
_SENDER = Hooks(methods={"callback_func": ("req_id", "req_meta")})
_RECEIVER = Hooks(attributes=("metadata",))


class LayerwisePlugin(RankPlugin):
    """The worker meets its peers on the engine's loop. A layer's task keeps its own copy of their addresses."""

    connector = "ascend-layerwise"
    knows_pcp_ranks = True

    def check_hooks(self) -> None:
        worker = self.worker
        require(worker, _WORKER)
        if worker.kv_send_layer_thread is not None:
            require(worker, _PREFILL)
            require(worker.kv_send_layer_thread, _SENDER)
        if worker.kv_recv_layer_thread is not None:
            require(worker.kv_recv_layer_thread, _RECEIVER)

    def record(self) -> Worker:
        worker, receiver = self.worker, self.worker.kv_recv_layer_thread
        layers = worker.layer_metadata.values()
        return Worker(
            rank=Rank(pp=get_pp_group().rank_in_group, tp=worker.tp_rank, pcp=worker.pcp_rank),
            host=worker.side_channel_host,
            ports={"rpc": worker.te_rpc_port} | ({} if receiver is None else {"side_channel": worker.handshake_port}),
            engine_id=worker.engine_id,
            kv_base_addrs=tuple(base for layer in layers for base in layer.kv_caches_base_addr),
            block_lens=tuple(length for layer in layers for length in layer.block_len),
            payload=b"" if receiver is None else msgspec.msgpack.encode(receiver.metadata),
        )

    def follow_peers(self) -> None:
        sender = self.worker.kv_send_layer_thread
        if sender is None:
            return
        self._lock = threading.Lock()  # for the worker's two maps of peers
        self._notices = ThreadPoolExecutor(1, "kvregistry-refusal")
        self.changes.callback(self._notices.shutdown, wait=False, cancel_futures=True)
        # The Ascend platform gives each boot's engine id a random suffix.
        self._peers = self.follow("producer", "engine_id", self._forget, self._remember, unique_keys=True)
        self.changes.wrap(self.worker, "prepare_layerwise_step", self._prepare)
        self.changes.wrap(self.worker, "update_decoder_info", self._address)
        self.changes.wrap(sender, "callback_func", self._signal_end)

    def _prepare(self, stock: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes out a refused request whose layout would end the engine here.

        Any other stays until _address. The ranks exchange heads for the same requests in between, and they do not all
        hear of a peer at the same instant.
        """
        for request_id, request in list(metadata.requests.items()):
            try:
                self._peers.check(request.remote_engine_id)
            except PeerRefused as refusal:
                trial = type(metadata)()
                trial.requests[request_id] = copy.deepcopy(request)
                try:
                    stock(trial, *args, **kwargs)
                except Exception:
                    _log.warning("request %s fails: %s", request_id, refusal)
                    del metadata.requests[request_id]
                    if request.chunk_finish and self.published.rank == Rank():
                        self._notices.submit(self._signal_refusal, request_id, request)
        return stock(metadata, *args, **kwargs)

    def _address(self, stock: Any, req_id: str, req_meta: Any, *args: Any, **kwargs: Any) -> Any:
        """The worker fails the request on an exception, and logs its text."""
        engine_id = req_meta.remote_engine_id
        self._peers.check(engine_id)
        with self._lock:
            if req_meta.remote_port in self.worker.remote_layer_metadata.get(engine_id, ()):
                return stock(req_id, req_meta, *args, **kwargs)
        release = self._peers.hold(engine_id)
        try:
            peer = self._peers.get(engine_id)
            if peer is not None:
                self._remember(peer)
            return stock(req_id, req_meta, *args, **kwargs)
        finally:
            self._close_query_sockets()
            release()

    def _close_query_sockets(self) -> None:
        """The worker opens one for each query, and would keep dialling a dead peer on it."""
        poller = self.worker.remote_poller
        for sock, _ in list(poller.sockets):
            poller.unregister(sock)
            sock.close(linger=0)
        self.worker.remote_sockets.clear()

    def _signal_end(self, stock: Any, req_id: str, req_meta: Any, *args: Any, **kwargs: Any) -> None:
        """Leaves out a dead peer. Every other request's layers would queue behind seconds of retries."""
        if not (self.settings.refuse and self._peers.ended(req_meta.remote_engine_id)):
            stock(req_id, req_meta, *args, **kwargs)

    def _signal_refusal(self, request_id: str, request: Any) -> None:
        for tp in range(request.remote_tp_size):
            to_rank = dataclasses.replace(request, remote_port=request.remote_port + tp, trans_count=[0])
            self._signal_end(self.worker.send_done_send_signal, request_id, to_rank, 0, trans_flag=False)

    def _remember(self, peer: Peer) -> None:
        worker = self.worker
        if worker.pd_head_ratio > 1:
            return  # The worker must open its link before heads are exchanged, and does so only to a peer that it asks.
        try:
            replies = {linked.ports["side_channel"]: worker.decoder.decode(linked.payload) for linked in peer.workers}
        except (KeyError, msgspec.DecodeError):
            return  # Something else registered the peer, so its side channel is asked.
        with self._lock:
            for port, reply in replies.items():
                worker.remote_te_port[peer.key][port] = reply.te_rpc_port
                worker.remote_layer_metadata[peer.key][port] = reply.layer_metadata

    def _forget(self, gone: Gone) -> None:
        with self._lock:
            self.worker.remote_layer_metadata.pop(gone.key, None)
            self.worker.remote_te_port.pop(gone.key, None)


extend = LayerwisePlugin.extend
