"""What the vLLM connectors share whose ranks each publish for themselves: Mooncake's, Ascend's and FlagCX's."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from ..client import Client
from ..engine import HostPort, Worker
from . import hooks, vllm_config
from .peers import Gone, Peer, Peers, address
from .publisher import Publisher
from .vllm import describe

_log = logging.getLogger("kvregistry")

_CONNECTOR = hooks.Hooks(methods={"register_kv_caches": ("kv_caches",), "shutdown": ()})
_LINK_BYTES = 128


class RankPlugin(abc.ABC):
    """One rank's plug-in. It starts once the stock worker has registered its memory.

    It wraps methods of the worker object, and leaves its class alone: vllm-ascend picks code by that exact class.
    """

    connector: ClassVar[str]
    """The registry's name for it."""
    features: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def extend(cls, stock: type) -> type:
        """Returns a subclass of the stock connector whose workers have this plug-in."""
        hooks.require(stock, _CONNECTOR)

        class Extended(stock):  # type: ignore[misc]
            _kvregistry: RankPlugin | None = None

            def register_kv_caches(self, *args: Any, **kwargs: Any) -> None:
                super().register_kv_caches(*args, **kwargs)
                with hooks.or_stock(describe(stock.__name__)):
                    if self._kvregistry is None:
                        self._kvregistry = cls(self)
                    else:
                        self._kvregistry.publish_again()

            def shutdown(self) -> None:
                if self._kvregistry is not None:
                    self._kvregistry.close()
                    self._kvregistry = None
                super().shutdown()

        # vLLM finds a connector's statistics by its class's name.
        Extended.__name__ = Extended.__qualname__ = stock.__name__
        return Extended

    def __init__(self, stock: Any) -> None:
        import vllm

        self.stock, self.worker = stock, stock.connector_worker
        self.check_hooks()
        config = self.worker.vllm_config
        self.settings = vllm_config.settings(config)
        self.spec = vllm_config.spec(
            config,
            self.settings,
            connector=self.connector,
            version=vllm.__version__,
            # Unlike the cache's configuration, these are the same on every stage.
            hybrid=bool(config.model_config.is_hybrid or config.model_config.is_attention_free),
            block_size=config.cache_config.block_size,
            layout=self.layout(),
            features=self.features,
            bootstrap=self.bootstrap(),
        )
        self.published = self.record()
        self._undo: list[Callable[[], object]] = []
        try:
            self.follow_peers()
            self._publisher = Publisher(Client(), self.settings, self.spec, [self.published])
        except BaseException:
            self.close()
            raise
        self._undo.append(self._publisher.close)

    @abc.abstractmethod
    def check_hooks(self) -> None:
        """Raises HooksDiffer unless the worker has all that the plug-in uses."""

    @abc.abstractmethod
    def record(self) -> Worker:
        """Returns what the rank publishes."""

    @abc.abstractmethod
    def follow_peers(self) -> None:
        """Calls follow() and wrap() for each side of a transfer that the rank takes."""

    def layout(self) -> str:
        return ""

    def bootstrap(self) -> HostPort | None:
        return None

    def publish_again(self) -> None:
        self.published = dataclasses.replace(self.record(), memory_epoch=self.published.memory_epoch + 1)
        self._publisher.update([self.published])

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def follow(
        self,
        side: Literal["consumer", "producer"],
        by: str,
        drop: Callable[[Gone], object],
        connect: Callable[[Peer], object] | None = None,
        unique_keys: bool = False,
    ) -> Peers:
        rank = self.published.rank
        peers = Peers(
            self.settings,
            side=side,
            by=by,
            drop=drop,
            connect=connect,
            rank=rank,
            spec=self.spec,
            unique_keys=unique_keys,
            # A link uses both devices, which must not happen while a starting engine captures its graphs.
            ready_only=True,
        )
        self._undo.append(peers.close)
        return peers

    def wrap(self, target: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method until close(). The wrapper gets the stock one before the call's arguments."""
        stock = getattr(target, method)
        if method in vars(target):
            self._undo.append(functools.partial(setattr, target, method, stock))
        else:
            self._undo.append(functools.partial(delattr, target, method))
        setattr(target, method, functools.partial(wrapper, stock))


class Callers:
    """The decode ranks that call a prefill rank, by the address of their transfer engine.

    A later boot may draw a dead one's port and call before the watch has told of it. So a call proves life, and only
    a caller that has ended since is refused as dead.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._called_after_end: set[str] = set()

    def heard(self, key: str) -> None:
        """Notes a call. Raises PeerRefused if the caller is incompatible."""
        if self._peers.watch.ended(key):
            self._called_after_end.add(key)
        else:
            self._called_after_end.discard(key)
            self._peers.get(key)  # The watch learns a later rank's key from this.

    def check(self, key: str) -> None:
        """Raises PeerRefused if the caller has ended since its call."""
        if key not in self._called_after_end:
            self._peers.check(key)


def open_links(transfer_engine: Any, own: Worker, peer: Peer) -> None:
    """Has Mooncake connect to a peer's ranks, which it otherwise does in the first transfer.

    It has no call for that which lets other threads run. So this reads a few bytes from each rank's first block into
    ours. vLLM keeps that block as a placeholder, and gives it to no request.
    """
    for worker in peer.workers:
        if worker.action == "transfer" and worker.kv_base_addrs and "rpc" in worker.ports:
            session, size = f"{worker.host}:{worker.ports['rpc']}", min(_LINK_BYTES, *own.block_lens)
            ours, theirs = own.kv_base_addrs[0], worker.kv_base_addrs[0]
            # It is not tried again, since Mooncake holds up transfers to other peers while it waits for one.
            if transfer_engine.batch_transfer_sync_read(session, [ours], [theirs], [size]) < 0:
                _log.warning("kvregistry could not open Mooncake's link to %s of %s", session, peer.engine.name)


def session_key(session: str) -> str:
    """Returns the key of a transfer engine's session, which is a host and a port with no brackets."""
    host, _, port = session.rpartition(":")
    return address(host, int(port))
