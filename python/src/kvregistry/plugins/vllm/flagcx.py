"""The plug-in for vllm-plugin-FL's FlagCXConnector. A decode rank calls the prefill ranks, which then write to it.

The request and the call carry all addresses, so it only publishes and refuses. FlagCX cannot close a connection, so
none is opened ahead.
"""

import logging
from typing import Any

from ...engine import Rank, Worker
from ..core.hooks import Hooks, require
from ..core.peers import Gone, PeerRefused, address
from .rank import Callers, RankPlugin, session_key

_log = logging.getLogger("kvregistry")

_CONNECTOR = Hooks(methods={"get_block_ids_with_load_errors": ()})
_WORKER = Hooks(
    methods={
        "start_load_kv": ("metadata",),
        "get_finished": (),
        "_send_kv_to_decode": ("meta",),
        "_get_conn": ("session",),
    },
    attributes=(
        "kv_role",
        "engine_id",
        "hostname",
        "rpc_port",
        "side_channel_port",
        "tp_rank",
        "kv_caches_base_addr",
        "block_len_per_layer",
        "kv_cache_layout",
        "kv_cache_config",
        "session_conns",
    ),
)


class FlagCXPlugin(RankPlugin):
    connector = "flagcx"

    def check_hooks(self) -> None:
        require(self.stock, _CONNECTOR)
        require(self.worker, _WORKER)

    def layout(self) -> str:
        return str(self.worker.kv_cache_layout)

    def record(self) -> Worker:
        worker = self.worker
        side_channel = {"side_channel": worker.side_channel_port + worker.tp_rank}
        return Worker(
            rank=Rank(tp=worker.tp_rank),
            host=worker.hostname,
            ports={"rpc": worker.rpc_port} | ({} if worker.kv_role == "kv_consumer" else side_channel),
            engine_id=worker.engine_id,
            kv_base_addrs=tuple(worker.kv_caches_base_addr),
            block_lens=tuple(worker.block_len_per_layer),
        )

    def follow_peers(self) -> None:
        worker = self.worker
        if worker.kv_role != "kv_consumer":
            self._callers = Callers(self.follow("producer", "rpc", self._forget_decode))
            self.changes.wrap(worker, "_send_kv_to_decode", self._answer_decode)
            self.changes.wrap(worker, "_get_conn", self._connection)
        # A load is failed by its blocks, which vLLM takes only from a model with one group of them.
        if worker.kv_role != "kv_producer" and len(worker.kv_cache_config.kv_cache_groups) == 1:
            self._refused: set[str] = set()
            self._unloaded_blocks: set[int] = set()
            self._prefills = self.follow("consumer", "side_channel", drop=lambda gone: None)
            self.changes.wrap(worker, "start_load_kv", self._start_loads)
            self.changes.wrap(worker, "get_finished", self._finished)
            self.changes.wrap(self.stock, "get_block_ids_with_load_errors", self._load_errors)

    def _answer_decode(self, stock: Any, meta: Any, *args: Any, **kwargs: Any) -> Any:
        """The worker logs an exception's text, and sends the decode rank an error."""
        self._callers.heard(address(meta.remote_hostname, meta.remote_port))
        return stock(meta, *args, **kwargs)

    def _connection(self, stock: Any, session: str, *args: Any, **kwargs: Any) -> Any:
        self._callers.check(session_key(session))
        return stock(session, *args, **kwargs)

    def _forget_decode(self, gone: Gone) -> None:
        # Not under the worker's lock, which it holds while it waits for a peer.
        for session in list(self.worker.session_conns):
            if session_key(session) == gone.key:
                self.worker.session_conns.pop(session, None)

    def _start_loads(self, stock: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        """Fails a refused load. The worker would only log it, and leave the request waiting."""
        for request_id, load in list(metadata.reqs_to_recv.items()):
            try:
                self._prefills.check(address(load.remote_host, load.remote_port))
            except PeerRefused as refusal:
                _log.warning("request %s fails: %s", request_id, refusal)
                del metadata.reqs_to_recv[request_id]
                blocks = {block for group in load.local_block_ids for block in group}
                if blocks:  # Without any, the call only frees the prefill's, and no request waits for it.
                    self._refused.add(request_id)
                    self._unloaded_blocks |= blocks
        return stock(metadata, *args, **kwargs)

    def _finished(self, stock: Any, *args: Any, **kwargs: Any) -> tuple[Any, set[str] | None]:
        sent, received = stock(*args, **kwargs)
        refused, self._refused = self._refused, set()
        return sent, refused.union(received or ()) or None

    def _load_errors(self, stock: Any) -> set[int]:
        blocks, self._unloaded_blocks = self._unloaded_blocks, set()
        return blocks.union(stock())


extend = FlagCXPlugin.extend
