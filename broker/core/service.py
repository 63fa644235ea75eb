"""The one way through: identify, authorize, take from the cache or mint, audit."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NoReturn

from prometheus_client import Counter, Gauge

from broker.core import log, policy
from broker.core.cache import Cache
from broker.core.caller import DAEMON, Caller, Daemon, Pod, Stranger
from broker.core.clock import Clock, rfc3339
from broker.core.credential import Credential
from broker.core.entries import Entry
from broker.core.errors import BadRequest, BrokerError, Denied, NotYet, UpstreamError
from broker.core.formats import NAME
from broker.core.rates import Quota, RateLimit
from broker.core.source import Grant, Offer, Request

MAX_PARAMS = 8
MAX_PARAM_LENGTH = 4096
MAX_WATCHES_PER_CALLER = 128
POD_REQUESTS_PER_SECOND, POD_REQUESTS_AT_ONCE = 100, 500
DENIALS_PER_SECOND, DENIALS_AT_ONCE = 20, 200
MAX_RECEIVERS = 4096
# A stream also looks again this often, for a change that wakes nobody, such as a replaced file.
WATCH_RECHECK = 30.0

REQUESTS = Counter("nodecred_requests", "Requests for a credential.", ["door", "result"])
IN_FLIGHT = Gauge("nodecred_requests_in_flight", "Requests that are waiting, as for a mint.")
_requests = cache(REQUESTS.labels)


class Service:
    def __init__(self, cache: Cache, clock: Clock) -> None:
        self.offers: Mapping[str, Offer] = {}
        self._cache = cache
        self._pod_requests = RateLimit("requests from this pod", POD_REQUESTS_PER_SECOND, POD_REQUESTS_AT_ONCE, clock)
        self._denials = RateLimit("denied requests", DENIALS_PER_SECOND, DENIALS_AT_ONCE, clock)
        self._watches = Quota("watches")
        self._watchers: set[asyncio.Event] = set()
        self._in_flight = 0
        self._settled: asyncio.Event | None = None
        IN_FLIGHT.set_function(lambda: self._in_flight)

    def configure(self, offers: Mapping[str, Offer]) -> None:
        self.offers = offers
        sources = {offer.fingerprint: offer.source for offer in offers.values()}
        held = {entry.key: entry.credential for entry in self._cache.entries() if entry.credential}
        self._cache.drop(lambda key: key.fingerprint not in sources)
        self._cache.drop(lambda key: key in held and sources[key.fingerprint].has_outdated(held[key]))
        self.recheck_streams()

    def recheck_streams(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    async def get(self, request: Request) -> Credential:
        self._in_flight += 1
        try:
            credential = await self._fetch(request)
        except BrokerError as error:
            _requests(request.door, error.result).inc()
            raise
        finally:
            self._in_flight -= 1
            if self._settled and not self._in_flight:
                self._settled.set()
        _requests(request.door, "ok").inc()
        return credential

    async def chained(self, name: str, rejected: float | None = None) -> Credential:
        """A credential that a `*_from` key names."""
        return await self.get(Request("chain", DAEMON, name, rejected=rejected))

    async def watch(self, request: Request) -> AsyncGenerator[Credential, None]:
        """The credential, and then each renewal. Upstream trouble after the first is waited out."""
        caller = await request.peer.identify()
        most = 2**31 if isinstance(caller, Daemon) else MAX_WATCHES_PER_CALLER
        self._watches.take(caller.key, most)
        self._watchers.add(woken := asyncio.Event())
        try:
            last = await self.get(request)
            yield last
            request = replace(request, recheck=True)
            while not self._settled:
                woken.clear()
                entry = self._cache.entry(await self.authorize(request))
                entry.watchers.add(woken)
                try:
                    credential = last
                    with suppress(UpstreamError, NotYet):
                        credential = await self._fetch(request)
                    if (credential.token, credential.expires_at) != (last.token, last.expires_at):
                        yield (last := credential)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(WATCH_RECHECK):
                            await woken.wait()
                finally:
                    entry.watchers.discard(woken)
            raise NotYet("the daemon is restarting; connect again")
        finally:
            self._watchers.discard(woken)
            self._watches.give_back(caller.key)

    async def authorize(self, request: Request) -> Grant:
        """What the caller would get, with nothing minted."""
        caller = await request.peer.identify()
        if isinstance(caller, Pod | Stranger) and not request.recheck:
            self._pod_requests.take(caller.key)
        try:
            if request.choose:
                request = await request.choose(caller, self.offers)
            return await self._grant(request, caller)
        except Denied as denial:
            self.deny(request, caller, denial)

    def deny(self, request: Request, caller: Caller, denial: Denied) -> NoReturn:
        # The limit keeps one caller from flooding the audit log.
        self._denials.take(caller.key)
        reason = denial.cause or denial.message
        log.audit(
            "denial", credential=request.name or request.kind, door=request.door, caller=caller.label, reason=reason
        )
        raise denial

    async def wind_down(self) -> None:
        """Ends the streams, and waits for the requests in flight."""
        self._settled = self._settled or asyncio.Event()
        self.recheck_streams()
        if self._in_flight:
            await self._settled.wait()

    async def _fetch(self, request: Request) -> Credential:
        offers = self.offers
        grant = await self.authorize(request)
        entry = self._cache.entry(grant)
        credential = await self._cache.get(entry, request.rejected)
        if offers is not self.offers:
            # The config changed during the mint, and the new one decides.
            return await self._fetch(request)
        self._audit_first_receipt(request, grant, entry, credential)
        return credential

    async def _grant(self, request: Request, caller: Caller) -> Grant:
        if request.params:
            _check_size(request.params)
        if request.kind:
            return await self._first_of_kind(request, caller)
        offer = self.offers.get(request.name)
        if offer and policy.allows(offer.allow, caller):
            return Grant(offer, await offer.source.order(request, caller), caller)
        NAME.check(request.name, "a credential's name")
        raise Denied(
            f"no credential {request.name} for this caller; check the name and its allow rules with nodecred doctor",
            cause=policy.why_not(offer.allow, caller) if offer else "the config has no credential of this name",
        )

    async def _first_of_kind(self, request: Request, caller: Caller) -> Grant:
        of_kind = [offer for offer in self.offers.values() if offer.kind == request.kind]
        denial = None
        for offer in of_kind:
            if policy.allows(offer.allow, caller):
                try:
                    return Grant(offer, await offer.source.order(request, caller), caller)
                except Denied as error:
                    denial = denial or error
        reasons = "; ".join(f"{offer.name}: {policy.why_not(offer.allow, caller)}" for offer in of_kind)
        raise denial or Denied(
            f"no {request.kind} identity for this caller; check the allow rules with nodecred doctor",
            cause=reasons or "the config has no credential of this kind",
        )

    @staticmethod
    def _audit_first_receipt(request: Request, grant: Grant, entry: Entry, credential: Credential) -> None:
        if grant.caller.key not in entry.receivers:
            if len(entry.receivers) < MAX_RECEIVERS:
                entry.receivers.add(grant.caller.key)
            log.audit(
                "receipt",
                credential=grant.offer.name,
                door=request.door,
                caller=grant.caller.label,
                expires_at=rfc3339(credential.expires_at),
                **({"for": grant.order.pod.label} if grant.order.pod else {}),
            )


def _check_size(params: Mapping[str, str]) -> None:
    if len(params) > MAX_PARAMS or any(len(key) + len(value) > MAX_PARAM_LENGTH for key, value in params.items()):
        raise BadRequest(f"the limit is {MAX_PARAMS} parameters of {MAX_PARAM_LENGTH} characters each")
