"""The issuer's TCP port. grpcio cannot limit one address's connections, so they reach it through the relay."""

import socket
from pathlib import Path

import grpc

from broker.callers.peers import AnonymousPeer
from broker.core.errors import Limited, SetupError
from broker.core.files import Watched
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


class _TlsRelay(Relay[AnonymousPeer]):
    name = "issuer"

    def refusal(self, error: Limited) -> bytes:
        """Nothing can be said before the handshake."""
        return b""


class IssuerPort:
    def __init__(self, settings: IssuerSettings, private_dir: Path) -> None:
        self._most_connections = CONNECTIONS_PER_STREAM * settings.max_streams_per_address
        self._relay = _TlsRelay(private_dir)
        self.certificate = Watched(
            lambda: grpc.ssl_server_certificate_configuration([settings.read_key_pair()]),
            settings.cert_file,
            settings.key_file,
        )
        self._server = grpc.aio.server(options=list(_OPTIONS.items()))
        # grpcio asks for the certificate at each handshake.
        tls = grpc.dynamic_ssl_server_credentials(self.certificate.get(), self.certificate.get)
        try:
            self._server.add_secure_port(f"unix:{self._relay.backend}", tls)
        except RuntimeError:
            raise SetupError(f"cannot make a socket in {private_dir}; set TMPDIR to a short path") from None

    def address_of(self, grpc_peer: str) -> str:
        return self._relay.peer(grpc_peer).origin

    async def start(self, join: Join) -> None:
        issuer_pb2_grpc.add_IssuerServicer_to_server(join, self._server)
        await self._server.start()

    async def accept(self, listening: socket.socket) -> None:
        await Listener(listening, AnonymousPeer, self._relay, self._most_connections).run()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
