"""Where the cache keeps its entries: bounded in memory, and mirrored in the private folder."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from cachetools import TLRUCache

from broker.core.clock import Clock
from broker.core.credential import Credential, Secret
from broker.core.errors import BrokerError, Limited
from broker.core.source import Grant, Key
from broker.core.store import Store
from broker.core.timing import is_servable, serve_until

MAX_ENTRIES = 20_000
MAX_ENTRIES_PER_OWNER = 64
# Long enough to remember a run of failures from one retry to the next.
MIN_STAY = 120.0


@dataclass(slots=True)
class Entry:
    key: Key
    owner: str
    # None after a restart, until someone asks again.
    grant: Grant | None = None
    credential: Credential | None = None
    renew_at: float = 0.0
    error: BrokerError | None = None
    failures: int = 0
    # These two are on the monotonic clock.
    retry_at: float = 0.0
    used_at: float = 0.0
    # Wall time less monotonic time, when the credential arrived.
    wall_lead: float = 0.0
    # Callers whose receipt of the current credential is in the audit log.
    receivers: set[str] = field(default_factory=set)
    watchers: set[asyncio.Event] = field(default_factory=set)
    flight: asyncio.Task[None] | None = None

    def hold(self, credential: Credential, renew_at: float, clock: Clock) -> None:
        self.credential, self.renew_at, self.error, self.failures = credential, renew_at, None, 0
        self.wall_lead = clock.now() - clock.monotonic()
        self.receivers.clear()

    def servable(self, now: float, monotonic: float) -> Credential | None:
        """By the wall clock, and by the time that has passed: a step back must not lengthen a token's life."""
        held = self.credential
        return held if held and is_servable(held, now) and monotonic + self.wall_lead < serve_until(held) else None

    def is_due(self, now: float, monotonic: float) -> bool:
        return self.due_in(now, monotonic) <= 0

    def due_in(self, now: float, monotonic: float) -> float:
        return self.renew_at - max(now, monotonic + self.wall_lead)

    def wake_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.set()


class Saved(msgspec.Struct):
    key: Key
    owner: str
    token: str
    details: dict[str, str]
    issued_at: float
    expires_at: float
    renew_at: float

    def __repr__(self) -> str:
        return f"Saved({self.key})"


def _leaves_at(key: Key, entry: Entry, now: float) -> float:
    return max(now + MIN_STAY, entry.credential.expires_at if entry.credential else 0.0)


class Entries(TLRUCache[Key, Entry]):
    def __init__(self, clock: Clock, store: Store[Saved], maxsize: int = MAX_ENTRIES) -> None:
        super().__init__(maxsize, _leaves_at, clock.now)
        self._store = store
        self.by_owner: dict[str, set[Key]] = {}
        # For looking at every entry without that counting as use.
        self.all: dict[Key, Entry] = {}
        for saved in store.load():
            self._restore(saved, clock)

    def add(self, entry: Entry) -> None:
        self.expire()
        if entry.owner:
            owned = self.by_owner.setdefault(entry.owner, set())
            if len(owned) >= MAX_ENTRIES_PER_OWNER:
                raise Limited(f"too many credentials and scopes for one caller: the limit is {MAX_ENTRIES_PER_OWNER}")
            owned.add(entry.key)
        self[entry.key] = self.all[entry.key] = entry

    def keep(self, entry: Entry) -> None:
        """Gives an entry at least `MIN_STAY` more, so that it does not lapse during its mint."""
        self.expire()
        if self.all.get(entry.key) is entry:
            self[entry.key] = entry

    def save(self, entry: Entry) -> None:
        """Records a change to an entry, unless it has been dropped meanwhile."""
        self.keep(entry)
        if self.all.get(entry.key) is not entry:
            return
        if held := entry.credential:
            times = held.issued_at, held.expires_at, entry.renew_at
            self._store.put(entry.key, Saved(entry.key, entry.owner, held.token.reveal(), dict(held.details), *times))
        else:
            self._store.remove(entry.key)

    def discard(self, key: Key) -> None:
        if key in self.all:
            self.pop(key, None)
            self._forget(key)

    def expire(self, time: Any = None) -> Any:
        expired: Iterable[tuple[Key, Entry]] = super().expire(time)
        for key, _ in expired:
            self._forget(key)
        return expired

    def popitem(self) -> tuple[Key, Entry]:
        key, entry = super().popitem()
        self._forget(key)
        return key, entry

    def _forget(self, key: Key) -> None:
        if entry := self.all.pop(key, None):
            if entry.owner:
                self.by_owner[entry.owner].remove(key)
                if not self.by_owner[entry.owner]:
                    del self.by_owner[entry.owner]
            self._store.remove(key)
            entry.wake_watchers()

    def _restore(self, saved: Saved, clock: Clock) -> None:
        credential = Credential(Secret(saved.token), saved.expires_at, saved.details, saved.issued_at)
        if is_servable(credential, clock.now()):
            entry = Entry(saved.key, saved.owner)
            entry.hold(credential, saved.renew_at, clock)
            self.add(entry)
        else:
            self._store.remove(saved.key)
