"""Accepts a socket's connections, within limits, and hands each to a door with its peer."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from prometheus_client import Counter

from broker.core import log
from broker.core.caller import Peer
from broker.core.errors import Limited
from broker.core.rates import Quota

MAX_CONNECTIONS_PER_USER = 2048
MAX_CONNECTIONS_PER_POD = 64
# For each group on each socket, so that no group can shut another out.
MAX_CONNECTIONS = 4096
_ACCEPTS_PER_TURN = 16

REFUSED = Counter("nodecred_connections_refused", "Connections closed at once because of a limit.", ["door"])


class Connected(Peer, Protocol):
    @property
    def origin(self) -> str:
        """What its connections are counted under."""

    @property
    def group(self) -> str:
        """Root, host users, pods or strangers."""

    @property
    def on_host(self) -> bool: ...


P = TypeVar("P", bound=Connected)
P_contra = TypeVar("P_contra", bound=Connected, contravariant=True)


class Door(Protocol[P_contra]):
    name: str

    async def serve(self, connection: socket.socket, peer: P_contra) -> None:
        """Owns the connection until it closes. When cancelled, it finishes the request in flight."""

    def refusal(self, error: Limited) -> bytes:
        """The last words to a connection that is over a limit."""


class Listener(Generic[P]):
    def __init__(
        self, listening: socket.socket, meet: Callable[[socket.socket], P], door: Door[P], per_origin: int | None = None
    ) -> None:
        self._per_origin = per_origin
        self._socket, self._meet, self._door = listening, meet, door
        self._connections: set[asyncio.Task[None]] = set()
        self._by_origin, self._by_group = Quota("connections from this caller"), Quota("connections")
        self._trouble = asyncio.Event()

    async def run(self) -> None:
        """The listening socket stays open afterwards, so that callers queue for whoever serves it next."""
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        try:
            while True:
                loop.add_reader(descriptor, self._accept)
                await self._trouble.wait()
                # With no descriptors left, accepting again at once would spin.
                loop.remove_reader(descriptor)
                await asyncio.sleep(0.25)
                self._trouble.clear()
        finally:
            loop.remove_reader(descriptor)
            # A task that is cancelled before its first step would never close its connection.
            await asyncio.sleep(0)
            for task in self._connections:
                task.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.error("cannot accept a connection", door=self._door.name, problem=error.strerror)
                self._trouble.set()
                return
            connection.setblocking(False)
            task = asyncio.create_task(self._serve(connection))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                peer = self._meet(connection)
                most = self._per_origin or (MAX_CONNECTIONS_PER_USER if peer.on_host else MAX_CONNECTIONS_PER_POD)
                with self._by_origin.holding(peer.origin, most), self._by_group.holding(peer.group, MAX_CONNECTIONS):
                    await self._door.serve(connection, peer)
            except Limited as error:
                REFUSED.labels(self._door.name).inc()
                connection.send(self._door.refusal(error))
