"""Gives a worker its peers' addresses, refuses those that are dead or incompatible, and drops those that have ended."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, TypeVar

from ..._fleet import ended_for_good
from ..._holds import Holds
from ..._subscription import Neighbours
from ...client import Client
from ...engine import Rank, Spec, Summary
from ...errors import Down, Incompatible, NotFound, RegistryError, Superseded
from ...pairing import Verdict, verdict
from ...replies import LinkedWorker
from .agent import BootListener
from .ahead import Ahead, Job
from .settings import Settings
from .unreachable import Unreachable
from .watch import Gone, PeerWatch, Target, address, describe_end

__all__ = ["Gone", "NotYet", "Peer", "PeerRefused", "Peers", "address"]

K = TypeVar("K")
V = TypeVar("V")

_log = logging.getLogger("kvregistry")

# A connector may have one handshake thread for all peers, so a registry that hangs must not hold it for long.
_TIMEOUT = 2.0
_ASK_AGAIN_SECONDS = 5.0
# Long enough for the requests that were routed before a boot's end, and shorter than an engine's start.
_REUSABLE_KEY_SECONDS = 30.0
_LEAST_NEIGHBOURS = 64
_MAX_NOTES = 4096
_FIRST_RANK = Rank()


class PeerRefused(RuntimeError):
    """The peer is dead or incompatible. Fail the request with this text, and leave the engine running."""


class NotYet(RuntimeError):
    """A handshake ahead must wait, for a cause on this side."""


@dataclass(frozen=True)
class Peer:
    """One DP rank of a live boot."""

    key: str
    engine: Summary
    dp: int
    workers: tuple[LinkedWorker, ...]
    """Those that the asking rank is linked to, each with its host, ports, KV base addresses and payload."""


class Peers:
    """One worker's view of its peers. Only fetch() and close() may wait for the agent or the registry.

    side is this worker's part in a transfer, and rank its place in its engine. by says what the connector's keys are:

        "engine_id"    the engine id of one of the peer's DP ranks
        "bootstrap"    address(host, port) of the peer's bootstrap server. The request then gives the DP rank
        a port's name  address(host, port) of that port, such as "rpc", on any of the peer's ranks

    drop(gone) must forget a key, and do nothing for one that the connector does not hold. It is called once the key's
    holds are released, on a thread of the cache or on the last holder's. Of the keys of a port's name it gets those of
    each DP rank's first worker, and those of every Peer that was handed out.

    connect(peer) must do the connector's handshake without touching device memory, and raise if that fails, to be
    tried again later. It is called on a background thread, within the settings' bounds, for each DP rank of each peer
    whose verdict is "pairs" and that is ready or about to be. It never runs before the drop of the key's last boot,
    and may run again for a peer that is connected. Without it, the addresses are only fetched ahead.
    A ready peer that keeps failing is reported to the agent as unreachable, unless the error is NotYet.
    is_isolated(own, peer) says whether that handshake leaves both engines as they were towards all other peers.

    unique_keys says that no later boot has the same key. Other keys may pass to an engine that the watch does not
    show. So they are refused as dead only for a short time, and while the watch is current and follows every peer.

    Until the registry has shown every rank of this boot, as published by plug-ins, nothing is given, refused or
    dropped. So an engine stays as stock if the plug-in has not started in one of its processes, or its agent hangs.
    Peers are judged by that registration, which has the operator's values too.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        side: Literal["consumer", "producer"],
        by: str,
        drop: Callable[[Gone], object],
        connect: Callable[[Peer], object] | None = None,
        is_isolated: Callable[[Spec, Spec], bool] = lambda own, peer: True,
        rank: Rank = _FIRST_RANK,
        unique_keys: bool = False,
        client: Client | None = None,
    ) -> None:
        self._settings, self._side, self._by, self._rank = settings, side, by, rank
        self._connect = connect
        self._is_isolated, self._unique_keys = is_isolated, unique_keys
        self._own: Summary | None = None
        self._name = self._boot_id = ""
        self._client = client or (
            Client._on_socket(settings.agent, _TIMEOUT) if settings.agent else Client(timeout=_TIMEOUT)
        )
        self._verdicts: dict[str, tuple[Summary, Verdict]] = {}
        self._asked: dict[Hashable, float] = {}
        self._warned: dict[str, str] = {}
        self._ahead = Ahead(self._wanted, settings.connect_ahead, settings.connect_concurrency)
        self._holds: Holds[str, Gone] = Holds(drop, self._ahead.refresh)
        self._role = "prefill" if side == "consumer" else "decode"
        self._unreachable = Unreachable(settings.agent)
        self._listener = BootListener(settings, self._follow)
        self.watch = PeerWatch(self._client, by, self._gone, self._changed)
        try:
            self._ahead.start()
            if settings.agent:
                self._listener.start()
            else:
                self._follow(settings.name, settings.boot_id)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._listener.close()
        self._unreachable.close()
        self._ahead.close()
        self.watch.close()
        self._client.close()

    def check(self, key: str) -> None:
        """Raises PeerRefused for a peer that is known to be dead or incompatible. It is cheap enough for each request.

        A peer whose lease has expired is not refused, as it may only be cut off from the registry.
        """
        target = self.watch.find(key)
        self._refuse(key, self.ended(key) if target is None else self._incompatibility(target.engine))

    def ended(self, key: str) -> str | None:
        """Says how the key's boot has ended, if the key is known to be dead."""
        if self._own is None:
            return None
        if self._unique_keys:
            return self.watch.ended(key)
        if self.watch.table.settled and self.watch.table.has_all_neighbours:
            return self.watch.ended(key, within=_REUSABLE_KEY_SECONDS)
        return None

    def get(self, key: str, dp: int | None = None) -> Peer | None:
        """Checks a peer and returns it from the cache. None means: use the stock side channel.

        It is for the engine's loop. A miss is fetched in the background, for a later call. dp is the peer's own DP
        rank, and is needed only with a bootstrap address.
        """
        if self._own is None:
            return None
        self.check(key)
        target = self.watch.find(key)
        if target is not None:
            with contextlib.suppress(NotFound):
                return self._peer(key, target, dp, fetch=False)
        now = time.monotonic()
        if now >= self._asked.get((key, dp), now):
            _note(self._asked, (key, dp), now + _ASK_AGAIN_SECONDS)
            self._ahead.submit((key, dp), functools.partial(self._prefetch, key, dp))
        return None

    def fetch(self, key: str, dp: int | None = None) -> Peer | None:
        """Does what get does, but waits for a miss: up to 2 s for each of the registry's URLs, unless it is known
        to be away. It is for a connector's handshake thread.
        """
        if self._own is None:
            return None
        self.check(key)
        away = self.watch.table.error is not None
        try:
            target = self.watch.find(key) or (None if away else self._resolve(key))
            if target is not None:
                self._refuse(key, self._incompatibility(target.engine))
                return self._peer(key, target, dp, fetch=not away)
        except (Superseded, Down) as error:
            if self._unique_keys and (isinstance(error, Superseded) or ended_for_good(error)):
                self.watch.note_ended(key, "", str(error))
                self._refuse(key, str(error))
        except (NotFound, Incompatible):
            pass  # No known failure was found, and the engine's own handshake is the judge of the rest.
        except RegistryError as error:
            _log.warning("kvregistry has no answer on peer %s, so the side channel is used: %s", key, error)
        self.check(key)
        return None

    def hold(self, key: str) -> Callable[[], None]:
        """Marks a transfer as under way, and returns the function that ends it. The key's drop waits for that."""
        return self._holds.hold(key)

    def _follow(self, name: str, boot_id: str) -> None:
        self._name, self._boot_id = name, boot_id
        self.watch.table.start(Neighbours(name, self._role, max(self._settings.connect_ahead, _LEAST_NEIGHBOURS)))

    def _changed(self, engine: Summary) -> None:
        if self._own is None and (engine.name, engine.boot_id) == (self._name, self._boot_id):
            has_all_ranks = not (engine.provisional or engine.workerless or engine.missing or engine.state == "down")
            # The operator may have given one role to a connector that can take both. Its other side stays as stock.
            if has_all_ranks and engine.role != self._role:
                self._own = engine
        self._ahead.refresh()

    def _gone(self, gone: Gone) -> None:
        self._unreachable.forget(gone.key)
        if self._own is not None:
            self._holds.retire(gone.key, gone)()

    def _refuse(self, key: str, why: str | None) -> None:
        if not why:
            return
        if self._settings.refuse:
            raise PeerRefused(f"kvregistry refuses peer {key}: {why}")
        if self._warned.get(key) != why:
            _note(self._warned, key, why)
            _log.warning("kvregistry would refuse peer %s, but KVREGISTRY_REFUSALS is warn: %s", key, why)

    def _incompatibility(self, peer: Summary) -> str:
        if self._own is None or peer.provisional or not self._settings.enforce_compatibility:
            return ""
        details = "; ".join(f"{reason.code}: {reason.detail}" for reason in self._verdict(self._own, peer).fails)
        return details and f"{peer.name} is incompatible: {details}"

    def _verdict(self, own: Summary, peer: Summary) -> Verdict:
        known = self._verdicts.get(peer.name)
        if known is None or known[0] is not peer:
            known = (peer, verdict(peer, own) if self._side == "consumer" else verdict(own, peer))
            _note(self._verdicts, peer.name, known)
        return known[1]

    def _resolve(self, key: str) -> Target | None:
        """Asks for a key that the watch does not know: a new one, an earlier boot's, or that of a later rank."""
        by_id = self._by == "engine_id"
        listing = self._client.engines(state="all", engine_id=key if by_id else None, address=None if by_id else key)
        engines = sorted(listing.engines, key=lambda engine: (engine.state != "down", engine.generation))
        if not engines:
            if by_id:  # Only this route looks into the history, and raises Superseded.
                own = self._name
                producer, consumer = (None, own) if self._side == "consumer" else (own, None)
                self._client.handshake(producer=producer, consumer=consumer, asker=self._side, peer_engine_id=key)
            return None
        live = [engine for engine in engines if engine.state != "down"]
        names = [engine.name for engine in live or engines[-1:]]
        with contextlib.ExitStack() as following:  # The table keeps those that it shows as live.
            following.callback(self.watch.table.follow(*names))
            self.watch.table.await_shown(names)
        if len(live) > 1:
            return None
        engine = engines[-1]
        if engine.state == "down":
            if ended_for_good(engine):
                self.watch.note_ended(key, engine.name, describe_end(engine, engine.reason))
            return None
        keys = self.watch.keys(engine)
        if key not in keys and not engine.workerless:
            workers = self.watch.cache.lookup(engine.name, boot_id=engine.boot_id, lean=True).workers
            self.watch.learn(engine, workers)
            keys = self.watch.keys(engine, workers)
        return Target(engine, keys[key]) if key in keys else None

    def _peer(self, key: str, target: Target, dp: int | None, fetch: bool) -> Peer | None:
        engine = target.engine
        dp = target.dp if target.dp is not None else 0 if engine.parallel.dp == 1 else dp
        if dp is None or engine.workerless:
            return None
        own, consumes = self._name, self._side == "consumer"
        reply = self.watch.cache.handshake(
            producer=engine.name if consumes else own,
            consumer=own if consumes else engine.name,
            asker=self._side,
            pp=self._rank.pp,
            tp=self._rank.tp,
            pcp=self._rank.pcp,
            peer_dp=dp,
            boot_id=engine.boot_id,
            lean=True,
            fetch=fetch,
        )
        if fetch:
            self.watch.learn(reply.engine, reply.workers)
        return Peer(key, engine if engine.version == reply.engine.version else reply.engine, dp, reply.workers)

    def _prefetch(self, key: str, dp: int | None) -> None:
        with contextlib.suppress(PeerRefused):
            self.fetch(key, dp)

    def _wanted(self) -> dict[Hashable, Job]:
        own = self._own
        # The registry plans a handshake from the specs of two live boots.
        if own is None or self.watch.table.get(own.name) is None:
            return {}
        jobs: dict[Hashable, Job] = {}
        targets = self.watch.targets()
        undropped = self._holds.undropped()
        for key, target in targets.items():
            engine = target.engine
            if engine.role not in (self._role, "both") or engine.name == self._name or engine.workerless:
                continue
            # Routers hear of readiness when we do, so the handshake is ahead only if it begins while the peer starts.
            if engine.state != "ready" and (engine.state != "unready" or engine.reason not in ("", "starting")):
                continue
            if key in undropped or key not in self.watch.keys(engine) or engine.provisional:
                continue
            if self._verdict(own, engine).outcome != "pairs" or not self._is_isolated(own, engine):
                continue
            for dp in range(engine.parallel.dp) if target.dp is None else [target.dp]:
                jobs[target.claim, dp] = functools.partial(self._connect_ahead, key, target, dp)
        return jobs

    def _connect_ahead(self, key: str, target: Target, dp: int) -> None:
        release = self.hold(key)
        try:
            now = self.watch.find(key)
            if now is None or now.claim is not target.claim:
                return
            peer = self._peer(key, target, dp, fetch=True)
            if peer is not None and self._connect is not None:
                self._shake_hands(self._connect, peer, target)
                _log.info("kvregistry connected ahead to peer %s of %s", key, target.engine.name)
        except Incompatible:
            pass  # The registry's rules are newer than ours.
        except Exception as error:
            raise RuntimeError(f"peer {key} of {target.engine.name}: {error}") from error
        finally:
            release()

    def _shake_hands(self, connect: Callable[[Peer], object], peer: Peer, target: Target) -> None:
        try:
            connect(peer)
        except Exception as error:
            now = self.watch.find(peer.key)
            if not isinstance(error, NotYet) and now and now.claim is target.claim and now.engine.state == "ready":
                self._unreachable.failed(self._name, peer.key, peer.dp, peer.engine, error)
            raise
        self._unreachable.forget(peer.key, peer.dp)


def _note(notes: dict[K, V], key: K, value: V) -> None:
    """Keeps notes that are cheap to make again within a bound."""
    if len(notes) >= _MAX_NOTES:
        notes.clear()
    notes[key] = value
