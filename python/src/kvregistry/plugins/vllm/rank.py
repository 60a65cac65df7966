"""What the vLLM connectors share whose ranks each publish for themselves: Mooncake's, Ascend's and FlagCX's."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from ...engine import HostPort, Worker
from ..core import hooks
from ..core.peers import Gone, Peer, Peers, address
from ..core.publisher import publisher_of
from . import config as vllm_config
from . import describe

_CONNECTOR = hooks.Hooks(methods={"register_kv_caches": ("kv_caches",), "shutdown": ()})


class RankPlugin(abc.ABC):
    """One rank's plug-in. It starts once the stock worker has registered its memory.

    It wraps methods of the worker object, and leaves its class alone: vllm-ascend picks code by that exact class.
    """

    connector: ClassVar[str]
    """The registry's name for it."""
    transfer_mode: ClassVar[str] = ""
    knows_pcp_ranks: ClassVar[bool] = False

    @classmethod
    def extend(cls, stock: type) -> type:
        """Returns a subclass of the stock connector whose workers have this plug-in."""
        hooks.require(stock, _CONNECTOR)

        class Extended(stock):  # type: ignore[misc]
            _kvregistry: RankPlugin | None = None
            _kvregistry_tried = False

            def register_kv_caches(self, *args: Any, **kwargs: Any) -> None:
                super().register_kv_caches(*args, **kwargs)
                if self._kvregistry is not None:
                    self._kvregistry.publish_again()
                elif not self._kvregistry_tried:
                    self._kvregistry_tried = True
                    with hooks.or_stock(describe(stock.__name__)) as changes:
                        self._kvregistry = cls(self, changes)

            def shutdown(self) -> None:
                if self._kvregistry is not None:
                    self._kvregistry.changes.close()
                    self._kvregistry = None
                super().shutdown()

        # vLLM finds a connector's statistics by its class's name.
        Extended.__name__ = Extended.__qualname__ = stock.__name__
        return Extended

    def __init__(self, stock: Any, changes: hooks.Changes) -> None:
        import vllm

        self.stock, self.worker, self.changes = stock, stock.connector_worker, changes
        self.check_hooks()
        config = self.worker.vllm_config
        if config.parallel_config.prefill_context_parallel_size > 1 and not self.knows_pcp_ranks:
            raise ValueError("it does not support prefill context parallelism")
        self.settings = vllm_config.settings(config)
        spec = vllm_config.spec(
            config,
            self.settings,
            connector=self.connector,
            version=vllm.__version__,
            # Unlike the cache's configuration, these are the same on every stage.
            hybrid=bool(config.model_config.is_hybrid or config.model_config.is_attention_free),
            block_size=config.cache_config.block_size,
            layout=self.layout(),
            transfer_mode=self.transfer_mode,
            bootstrap=self.bootstrap(),
        )
        self.published = self.record()
        self.follow_peers()
        self._publisher = changes.own(publisher_of(self.settings, spec, [self.published]))
        self._publisher.start()

    @abc.abstractmethod
    def check_hooks(self) -> None:
        """Raises HooksDiffer unless the worker has all that the plug-in uses."""

    @abc.abstractmethod
    def record(self) -> Worker:
        """Returns what the rank publishes."""

    @abc.abstractmethod
    def follow_peers(self) -> None:
        """Calls follow() and changes.wrap() for each side of a transfer that the rank takes."""

    def layout(self) -> str:
        return ""

    def bootstrap(self) -> HostPort | None:
        return None

    def publish_again(self) -> None:
        self.published = dataclasses.replace(self.record(), memory_epoch=self.published.memory_epoch + 1)
        self._publisher.update([self.published])

    def follow(
        self,
        side: Literal["consumer", "producer"],
        by: str,
        drop: Callable[[Gone], object],
        connect: Callable[[Peer], object] | None = None,
        unique_keys: bool = False,
    ) -> Peers:
        rank = self.published.rank
        peers = Peers(self.settings, side=side, by=by, drop=drop, connect=connect, rank=rank, unique_keys=unique_keys)
        return self.changes.own(peers)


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


def session_key(session: str) -> str:
    """Returns the key of a transfer engine's session, which is a host and a port with no brackets."""
    host, _, port = session.rpartition(":")
    return address(host, int(port))
