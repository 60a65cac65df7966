"""Decides, from the registry, whether the engine id that a request names may be used."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from .._fleet import Change, ended_for_good
from ..client import Client
from ..engine import Summary
from ..errors import Down, Incompatible, NotFound, RegistryError, Superseded
from ..table import Table
from ._settings import Settings

V = TypeVar("V")

_log = logging.getLogger("kvregistry")


class PeerChecker:
    """Follows the namespace, and calls on_gone(engine_id, why) on the watch's thread when a peer's boot goes down.

    Only a definite answer refuses a peer. One that has expired may just be cut off from the registry, so it is
    reported as gone, but a later request may handshake with it again.
    """

    def __init__(
        self, client: Client, settings: Settings, on_gone: Callable[[str, str], object], remember: int = 4096
    ) -> None:
        self._client = client
        self._settings = settings
        self._on_gone = on_gone
        self._remember = remember
        # Only the watch's thread writes these.
        self._ended: OrderedDict[str, str] = OrderedDict()
        self._expired: OrderedDict[str, Summary] = OrderedDict()
        self.table = Table(client, on_change=self._changed)

    def close(self) -> None:
        self.table.close()
        self._client.close()

    def ended(self, engine_id: str) -> str | None:
        """Says how the boot of an engine id ended for good, if the watch has seen that. It uses no network."""
        return self._ended.get(engine_id)

    def refusal(self, engine_id: str) -> str | None:
        """Says why not to handshake with a peer. It may wait for the registry, so it is not for the engine's loop."""
        why = self.ended(engine_id)
        if why:
            return why
        if self.table.error is not None:
            return None
        try:
            self._client.handshake(consumer=self._settings.name, peer_engine_id=engine_id)
        except Superseded as error:
            return str(error)
        except Incompatible as error:
            return str(error) if self._settings.enforce_compatibility else None
        except Down as error:
            return str(error) if ended_for_good(error) else None
        except NotFound:
            pass
        except RegistryError as error:
            _log.warning("peer %s goes unchecked: %s", engine_id, error)
        return None

    def _changed(self, change: Change) -> None:
        engine = change.engine
        if engine.state == "down":
            if not ended_for_good(engine):
                self._put_bounded(self._expired, engine.name, engine)
            self._report_gone(engine)
            return
        # The table forgets an expired boot, and so does not report that it was replaced.
        earlier = self._expired.pop(engine.name, None)
        if earlier is not None and earlier.boot_id != engine.boot_id:
            self._report_gone(replace(earlier, reason="superseded"))
        # An id can be live again: a registry that lost its data may have put two boots in the wrong order.
        for replica in engine.replicas:
            self._ended.pop(replica.engine_id, None)

    def _report_gone(self, engine: Summary) -> None:
        why = f"{engine.reason}: boot {engine.boot_id} of {engine.name}"
        for replica in engine.replicas:
            if replica.engine_id:
                if ended_for_good(engine):
                    self._put_bounded(self._ended, replica.engine_id, why)
                self._on_gone(replica.engine_id, why)

    def _put_bounded(self, entries: OrderedDict[str, V], key: str, value: V) -> None:
        entries[key] = value
        if len(entries) > self._remember:
            entries.popitem(last=False)
