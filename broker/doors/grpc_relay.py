"""Carries broker.sock's connections to grpcio, which can neither identify a Unix peer nor take a socket from systemd.

Each relayed connection binds a name of its own in the private folder. grpcio reports that name as the call's peer.
"""

import asyncio
import itertools
import socket
from contextlib import suppress
from pathlib import Path
from typing import Generic, cast

from broker.core.errors import Denied, Limited
from broker.core.minter import MINT_TIMEOUT
from broker.doors.listener import P

_ENHANCE_YOUR_CALM = 11


class _Half(asyncio.Protocol):
    """Writes what it reads to the other half, and reads only as fast as that one drains."""

    other: "_Half"
    transport: asyncio.Transport

    def __init__(self, closed: asyncio.Event) -> None:
        self._closed = closed
        self._early: list[bytes] | None = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def open(self) -> None:
        self.other.transport.writelines(self._early or ())
        self._early = None

    def data_received(self, data: bytes) -> None:
        if self._early is not None:
            self._early.append(data)
        elif not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()


class Relay(Generic[P]):
    name = "grpc"

    def __init__(self, private_dir: Path) -> None:
        self.backend = private_dir / "g"
        self._peers: dict[str, P] = {}
        self._numbers = itertools.count()

    def peer(self, grpc_peer: str) -> P:
        try:
            return self._peers[grpc_peer.rpartition("/")[2]]
        except KeyError:
            raise Denied("this connection did not come through broker.sock") from None

    def refusal(self, error: Limited) -> bytes:
        """HTTP/2's empty SETTINGS frame, then a GOAWAY that carries the reason."""
        goaway = bytes(4) + _ENHANCE_YOUR_CALM.to_bytes(4) + error.message.encode()
        return bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]) + len(goaway).to_bytes(3) + bytes([7, 0, 0, 0, 0, 0]) + goaway

    async def serve(self, connection: socket.socket, peer: P) -> None:
        name = f"r{next(self._numbers):x}"
        self._peers[name] = peer
        # When the daemon stops, grpcio ends each connection once its calls are done.
        relay = asyncio.ensure_future(self._relay(connection, self.backend.with_name(name)))
        try:
            await asyncio.shield(relay)
        except asyncio.CancelledError:
            with suppress(OSError):
                await asyncio.wait_for(relay, MINT_TIMEOUT + 2)
            raise
        finally:
            del self._peers[name]

    async def _relay(self, connection: socket.socket, own_path: Path) -> None:
        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        outer, inner = _Half(closed), _Half(closed)
        outer.other, inner.other = inner, outer
        with socket.socket(socket.AF_UNIX) as backend:
            backend.setblocking(False)
            own_path.unlink(missing_ok=True)
            backend.bind(str(own_path))
            own_path.unlink()
            await self._connect(backend)
            try:
                await loop.connect_accepted_socket(lambda: inner, backend)
                await loop.connect_accepted_socket(lambda: outer, connection)
                if not closed.is_set():
                    inner.open()
                    outer.open()
                    await closed.wait()
                if outer.transport.get_write_buffer_size():
                    await asyncio.sleep(0.5)
            finally:
                for half in (inner, outer):
                    if hasattr(half, "transport"):
                        half.transport.abort()

    async def _connect(self, backend: socket.socket) -> None:
        async with asyncio.timeout(5):
            while True:
                # A Unix socket has no "in progress": a full queue fails at once.
                with suppress(BlockingIOError):
                    return backend.connect(str(self.backend))
                await asyncio.sleep(0.01)
