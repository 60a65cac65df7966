"""The plug-in for vllm-ascend's MooncakeConnectorV1. A decode rank reads, and only it keeps anything of its peers."""

import collections
import threading
from typing import Any

import msgspec

from ...engine import Rank, Worker
from ..core.hooks import Hooks, require
from ..core.peers import Gone, Peer, address
from .rank import RankPlugin

# The receiving thread's maps by engine id and port, each with the field of a handshake reply that fills it.
_MAPS = {
    "remote_te_port": "te_rpc_port",
    "remote_block_size_scale": "block_size_scale",
    "remote_block_stride_per_addr": "block_strides",
    "remote_kv_group2layeridx": "kv_group2layeridx",
    "kv_caches_base_addr": "kv_caches_base_addr",
}
_WORKER = Hooks(
    methods={"start_load_kv": ("metadata",)},
    attributes=(
        "pp_rank",
        "tp_rank",
        "pcp_rank",
        "xfer_handshake_metadata",
        "kv_recv_thread",
        "local_remote_block_port_mapping",
        "remote_port_send_num",
    ),
)
_REPLY = Hooks(attributes=("engine_id", "local_ip", "handshake_port", "block_lens", *_MAPS.values()))
_RECEIVER = Hooks(
    methods={
        "_handle_request": ("req_meta",),
        "_transfer_kv_cache_all_groups": ("req_meta",),
        "_send_done_recv_signal": ("request_id", "remote_host", "remote_handshake_port"),
    },
    attributes=(
        "decoder",
        "remote_metadata_lock",
        "remote_sockets",
        "remote_sockets_lock",
        *_MAPS,
    ),
)


class AscendPlugin(RankPlugin):
    connector = "ascend"
    knows_pcp_ranks = True

    def check_hooks(self) -> None:
        require(self.worker, _WORKER)
        require(self.worker.xfer_handshake_metadata, _REPLY)
        self._receiver = self.worker.kv_recv_thread
        if self._receiver is not None:
            require(self._receiver, _RECEIVER)

    def record(self) -> Worker:
        worker, reply = self.worker, self.worker.xfer_handshake_metadata
        listens = self._receiver is None
        return Worker(
            rank=Rank(pp=worker.pp_rank, tp=worker.tp_rank, pcp=worker.pcp_rank),
            host=reply.local_ip,
            ports={"rpc": reply.te_rpc_port} | ({"side_channel": reply.handshake_port} if listens else {}),
            engine_id=reply.engine_id,
            kv_base_addrs=tuple(base for layer in reply.kv_caches_base_addr for base in layer),
            block_lens=tuple(length for layer in reply.block_lens for length in layer),
            payload=msgspec.msgpack.encode(reply) if listens else b"",
        )

    def follow_peers(self) -> None:
        self._dropped: set[str] = set()
        self.changes.wrap(self.worker, "start_load_kv", self._step)
        if self._receiver is None:
            return
        self._paths: dict[str, set[str]] = collections.defaultdict(set)  # of the side channels, by engine id
        self._handling = threading.local()
        # The Ascend platform gives each boot's engine id a random suffix.
        self._peers = self.follow("consumer", "engine_id", self._forget, self._remember, unique_keys=True)
        self.changes.wrap(self._receiver, "_handle_request", self._handle)
        self.changes.wrap(self._receiver, "_transfer_kv_cache_all_groups", self._read)
        self.changes.wrap(self._receiver, "_send_done_recv_signal", self._signal_done)

    def _step(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        # Recovery from a device fault makes a new transfer engine, on a new port.
        if self.worker.xfer_handshake_metadata.te_rpc_port != self.published.ports["rpc"]:
            self.publish_again()
        # These two maps belong to the engine's loop.
        while self._dropped:
            engine_id = self._dropped.pop()
            self.worker.local_remote_block_port_mapping.pop(engine_id, None)
            self.worker.remote_port_send_num.pop(engine_id, None)
        return stock(*args, **kwargs)

    def _handle(self, stock: Any, req_meta: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        engine_id = self._handling.engine_id = req_meta["remote_engine_id"]
        release = self._peers.hold(engine_id)
        try:
            return stock(req_meta, *args, **kwargs)
        finally:
            release()

    def _read(self, stock: Any, req_meta: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The receiver fails the request on an exception, and logs its text."""
        engine_id, port = req_meta["remote_engine_id"], req_meta["remote_handshake_port"]
        self._peers.check(engine_id)
        # After a failed read the receiver may forget only the addresses. It must then ask the peer, not us again.
        if port not in self._receiver.remote_te_port.get(engine_id, ()):
            peer = self._peers.fetch(engine_id)
            if peer is not None:
                self._remember(peer)
        return stock(req_meta, *args, **kwargs)

    def _signal_done(self, stock: Any, request_id: str, host: str, port: int, *args: Any, **kwargs: Any) -> None:
        """Leaves out a dead peer. Its successor's requests would queue behind seconds of retries."""
        engine_id = self._handling.engine_id
        if self.settings.refuse and self._peers.ended(engine_id):
            self._dropped.add(engine_id)
            return
        with self._receiver.remote_sockets_lock:
            self._paths[engine_id].add(f"tcp://{address(host, port)}")
        stock(request_id, host, port, *args, **kwargs)

    def _remember(self, peer: Peer) -> None:
        if peer.key == self.published.engine_id:  # One of the maps also holds the rank's own addresses.
            return
        try:
            replies = [self._receiver.decoder.decode(linked.payload) for linked in peer.workers]
        except msgspec.DecodeError:
            return  # Something else registered the peer, so its side channel is asked.
        with self._receiver.remote_metadata_lock:
            for reply in replies:
                for name, field in _MAPS.items():
                    getattr(self._receiver, name)[reply.engine_id][reply.handshake_port] = getattr(reply, field)

    def _forget(self, gone: Gone) -> None:
        receiver = self._receiver
        if gone.key == self.published.engine_id:
            return
        with receiver.remote_metadata_lock:
            for name in _MAPS:
                getattr(receiver, name).pop(gone.key, None)
        with receiver.remote_sockets_lock:
            idle = [sock for path in self._paths.pop(gone.key, ()) for sock in receiver.remote_sockets.pop(path, ())]
        for sock in idle:
            sock.close(linger=0)
        if gone.key in self.worker.local_remote_block_port_mapping or gone.key in self.worker.remote_port_send_num:
            self._dropped.add(gone.key)


extend = AscendPlugin.extend
