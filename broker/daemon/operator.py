"""The gRPC calls behind `status`, `whoami`, `refresh` and `doctor`."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from broker import __version__
from broker.core import log, policy
from broker.core.cache import Cache
from broker.core.caller import DAEMON, Caller, HostProcess, Peer
from broker.core.errors import BadRequest, Denied
from broker.core.formats import NAME
from broker.core.source import Request
from broker.core.status import CredentialStatuses, Status
from broker.daemon.assembly import Assembly, Lasting
from broker.doors.grpc import Call, timestamp
from broker.proto import broker_pb2 as pb


@dataclass
class Running:
    """The config in force."""

    config_file: Path | None
    assembly: Assembly
    loaded_at: float = 0.0
    config_error: str = ""

    def sink_statuses(self) -> list[Status]:
        return [sink.status() for sink in self.assembly.sinks]


class Operator:
    def __init__(self, running: Running, lasting: Lasting, cache: Cache, statuses: CredentialStatuses) -> None:
        self._running, self._cache, self._statuses = running, cache, statuses
        self._service, self._pods = lasting.service, lasting.pods

    def calls(self) -> dict[str, Call]:
        return {
            "WhoAmI": self._who_am_i,
            "GetStatus": self._status,
            "Refresh": self._refresh,
        }

    async def _operator(self, peer: Peer, call: str) -> Caller:
        caller = await peer.identify()
        if not (isinstance(caller, HostProcess) and caller.uid in (0, os.geteuid())):
            denial = Denied(f"{call} answers only a host process of root or of the daemon's user; try sudo")
            self._service.deny(Request("operator", peer), caller, denial)
        return caller

    async def _who_am_i(self, message: pb.WhoAmIRequest, peer: Peer) -> pb.WhoAmIResponse:
        caller = await peer.identify()
        allowed = [name for name, offer in self._service.offers.items() if policy.allows(offer.allow, caller)]
        return pb.WhoAmIResponse(caller=caller.label, credentials=allowed)

    async def _status(self, message: pb.GetStatusRequest, peer: Peer) -> pb.GetStatusResponse:
        await self._operator(peer, "status")
        running = self._running
        return pb.GetStatusResponse(
            version=__version__,
            node=running.assembly.config.node.name,
            config_file=str(running.config_file or ""),
            config_loaded_at=timestamp(running.loaded_at),
            config_error=running.config_error,
            credentials=map(_item, self._statuses.all()),
            sinks=map(_item, running.sink_statuses()),
        )

    async def _refresh(self, message: pb.RefreshRequest, peer: Peer) -> pb.RefreshResponse:
        caller, name = await self._operator(peer, "refresh"), NAME.check(message.name, "a credential's name")
        config = self._running.assembly.config.credentials.get(name)
        if config is None:
            raise BadRequest(f"the config has no credential {name}; nodecred status lists them")
        log.audit("refresh", credential=name, caller=caller.label)
        dropped = [entry for entry in self._cache.entries() if entry.key.name == name]
        self._cache.drop(lambda key: key.name == name)
        # A proof that a caller passed may have expired, so those wait until they are asked for again.
        grants = [entry.grant for entry in dropped if entry.grant and not entry.grant.order.proof]
        if not grants and not config.needs_calling_pod():
            with suppress(Denied, BadRequest):
                grants = [await self._service.authorize(Request("operator", DAEMON, name))]
        await asyncio.gather(*(self._cache.get(self._cache.entry(grant)) for grant in grants))
        return pb.RefreshResponse(dropped=len(dropped), minted=len(grants))


def _item(status: Status) -> pb.ItemStatus:
    return pb.ItemStatus(
        name=status.name,
        kind=status.kind,
        held=status.held,
        failing=status.failing,
        expires_at=timestamp(status.expires_at),
        renews_at=timestamp(status.renews_at),
        last_error=status.last_error,
    )
