"""An SSH agent for one credential. It lists and signs, with the node's key and never a pod's."""

import asyncio
import base64
import socket
from contextlib import suppress
from dataclasses import dataclass, field

from broker.core import ssh_keys
from broker.core.caller import Peer
from broker.core.clock import Clock
from broker.core.credential import Credential
from broker.core.errors import BrokerError, Limited
from broker.core.service import Service
from broker.core.source import Request
from broker.core.ssh_logins import AGENT_DOOR
from broker.doors import ssh_agent_wire as wire

MAX_FRAME_BYTES = 256 * 1024
# For a frame that has begun, and for its reply to be read.
FRAME_TIMEOUT = 10.0
# A kubelet keeps its connection for good. Only a caller whom the rules do not admit loses a quiet one.
IDLE_CHECK = 75.0
# Listing and signing are separate requests, and a renewal can fall between them.
GRACE = 60.0


@dataclass
class _Identity:
    key: ssh_keys.PrivateKey = field(repr=False)
    signs_until: float


class SshAgent:
    name = AGENT_DOOR

    def __init__(self, service: Service, credential: str, clock: Clock) -> None:
        self._service, self._credential, self._clock = service, credential, clock
        self._current: tuple[Credential, bytes] | None = None
        self._identities: dict[bytes, _Identity] = {}

    def refusal(self, error: Limited) -> bytes:
        return wire.string(wire.FAILURE)

    async def serve(self, connection: socket.socket, peer: Peer) -> None:
        """One request at a time, so that replies keep their order for a client that sends many at once."""
        request = Request(self.name, peer, self._credential)
        with suppress(wire.Garbage, EOFError, TimeoutError, BrokerError):
            while True:
                try:
                    async with asyncio.timeout(IDLE_CHECK):
                        start = await _receive(connection, 1)
                except TimeoutError:
                    await self._service.authorize(request)
                    continue
                exchange = asyncio.ensure_future(self._exchange(connection, start, request))
                try:
                    await asyncio.shield(exchange)
                except asyncio.CancelledError:
                    await asyncio.gather(exchange, return_exceptions=True)
                    raise

    async def _exchange(self, connection: socket.socket, start: bytes, request: Request) -> None:
        async with asyncio.timeout(FRAME_TIMEOUT):
            length = int.from_bytes(start + await _receive(connection, 3))
            if not 0 < length <= MAX_FRAME_BYTES:
                raise wire.Garbage
            message = await _receive(connection, length)
        try:
            reply = await self._answer(message, request)
        except BrokerError:
            # The protocol has no room for a reason. The audit log has it.
            reply = wire.FAILURE
        async with asyncio.timeout(FRAME_TIMEOUT):
            await asyncio.get_running_loop().sock_sendall(connection, wire.string(reply))

    async def _answer(self, message: bytes, request: Request) -> bytes:
        if message[0] not in (wire.LIST, wire.SIGN):
            # Among these is `session-bind`, which ssh sends first and can do without.
            return wire.FAILURE
        wanted = wire.parse_sign_request(message[1:]) if message[0] == wire.SIGN else None
        # Also for a key that was listed before, since the rules may have changed.
        credential = await self._service.get(request)
        blob = self._make_current(credential)
        if wanted is None:
            return wire.identities_reply(blob, f"{credential.details['username']}@nodecred:{self._credential}")
        identity = self._identities.get(wanted.blob)
        return wire.sign_reply(identity.key, wanted) if identity else wire.FAILURE

    def _make_current(self, credential: Credential) -> bytes:
        """Gives the certificate or the public key, as it is listed."""
        now = self._clock.now()
        if self._current is None or self._current[0] is not credential:
            for replaced in self._identities.values():
                replaced.signs_until = min(replaced.signs_until, now + GRACE)
            # Its source has validated it.
            key = ssh_keys.parse_private_key(credential.token.reveal(), self._credential, validate=False)
            certificate = credential.details.get("certificate")
            blob = base64.b64decode(certificate.split()[1]) if certificate else ssh_keys.wire_format(key.public_key())
            self._identities[blob] = _Identity(key, credential.expires_at + GRACE)
            self._current = credential, blob
        self._identities = {blob: each for blob, each in self._identities.items() if now < each.signs_until}
        return self._current[1]


async def _receive(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        chunk = await asyncio.get_running_loop().sock_recv(connection, count - len(received))
        if not chunk:
            raise EOFError
        received += chunk
    return bytes(received)
