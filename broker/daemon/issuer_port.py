"""The issuer's TCP port. grpcio cannot limit one address's connections, so they reach it through the relay.

Each certificate gets a grpcio server of its own. grpcio can swap certificates by itself, with dynamic credentials, but
in 1.86 handshakes that come together then corrupt its heap, which would let any stranger crash the issuer.
"""

import asyncio
import itertools
import socket
from pathlib import Path
from typing import NamedTuple

import grpc

from broker.callers.peers import AnonymousPeer
from broker.core.errors import Limited, SetupError
from broker.core.watched import Watched
from broker.doors.grpc_relay import Relay
from broker.doors.listener import Listener
from broker.issuer.config import IssuerSettings
from broker.issuer.join import MAX_PROOF_BYTES, STREAM_TIMEOUT, Join
from broker.proto import issuer_pb2_grpc

# More than streams, so that a node over that limit can still be told so.
CONNECTIONS_PER_STREAM = 4
SILENCE_TIMEOUT = 10.0
MAX_CONNECTION_AGE = 60.0
_OPTIONS = {
    # Up to here, a proof that is too large gets a proper refusal.
    "grpc.max_receive_message_length": 2 * MAX_PROOF_BYTES,
    "grpc.server_handshake_timeout_ms": int(SILENCE_TIMEOUT * 1000),
    "grpc.max_connection_idle_ms": int(SILENCE_TIMEOUT * 1000),
    "grpc.max_connection_age_ms": int(MAX_CONNECTION_AGE * 1000),
    "grpc.max_connection_age_grace_ms": int(STREAM_TIMEOUT * 1000),
}


class _Backend(NamedTuple):
    server: grpc.aio.Server
    path: Path


class IssuerPort:
    name = "issuer"

    def __init__(self, settings: IssuerSettings, relay: Relay[AnonymousPeer], join: Join) -> None:
        self._settings, self._relay, self._join = settings, relay, join
        self._numbers = itertools.count()
        self._newest = Watched(self._new_backend, settings.cert_file, settings.key_file)
        self._serving = self._newest.get()
        self._retiring: dict[asyncio.Task[None], _Backend] = {}
        self._switching, self._stopped = asyncio.Lock(), False

    async def start(self) -> None:
        await self._start(self._serving)

    async def accept(self, listening: socket.socket) -> None:
        most = CONNECTIONS_PER_STREAM * self._settings.max_streams_per_address
        await Listener(listening, AnonymousPeer, self, most).run()

    async def serve(self, connection: socket.socket, peer: AnonymousPeer) -> None:
        await self.follow_certificate()
        await self._relay.serve(connection, peer)

    def refusal(self, error: Limited) -> bytes:
        """Nothing can be said before the handshake."""
        return b""

    async def follow_certificate(self) -> None:
        async with self._switching:
            if not self._stopped and (newest := self._newest.get()) is not self._serving:
                await self._start(newest)
                task = asyncio.create_task(_retire(self._serving))
                self._retiring[task], self._serving = self._serving, newest
                task.add_done_callback(self._retiring.pop)

    async def stop(self, grace: float) -> None:
        async with self._switching:
            self._stopped = True
        await asyncio.gather(*(each.server.stop(grace) for each in (self._serving, *self._retiring.values())))

    async def _start(self, backend: _Backend) -> None:
        await backend.server.start()
        self._relay.backend = backend.path

    def _new_backend(self) -> _Backend:
        tls = grpc.ssl_server_credentials([self._settings.read_key_pair()])
        server, path = (
            grpc.aio.server(options=list(_OPTIONS.items())),
            self._relay.backend.with_name(f"g{next(self._numbers)}"),
        )
        issuer_pb2_grpc.add_IssuerServicer_to_server(self._join, server)
        try:
            server.add_secure_port(f"unix:{path}", tls)
        except RuntimeError:
            problem = f"gRPC cannot serve {self._settings.cert_file} on {path}; check it, and that TMPDIR is short"
            raise SetupError(problem) from None
        return _Backend(server, path)


async def _retire(backend: _Backend) -> None:
    """Connections that it has taken get their time to start a stream, and to finish it."""
    await asyncio.sleep(SILENCE_TIMEOUT)
    await backend.server.stop(STREAM_TIMEOUT)
