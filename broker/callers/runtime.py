"""Asks the container runtime which live sandbox holds an address. The API server's view of that lags."""

import asyncio
import ipaddress
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from broker.core.errors import NotYet
from broker.proto.cri import sandboxes_pb2 as cri
from broker.proto.cri.sandboxes_pb2_grpc import RuntimeServiceStub

TIMEOUT = 2.0
MAX_REPLY_BYTES = 16 * 2**20
# Only a list shows a network plugin that gave one address out twice, so none is relied on for longer.
LIST_LASTS = 1.0
_STATUSES_AT_ONCE = 32
_READY = cri.POD_SANDBOX_STATE_READY
_LIVE = cri.ListPodSandboxRequest(filter=cri.PodSandboxFilter(state=cri.PodSandboxStateValue(state=_READY)))
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.default_authority", "localhost"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Sandbox(NamedTuple):
    id: str
    pod_uid: str
    addresses: tuple[str, ...]


def canonical(address: str) -> str:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


class Runtime:
    """A sandbox's addresses never change, so they are kept. Whether it lives is asked every time."""

    def __init__(self, socket_path: Path) -> None:
        self._path = socket_path
        self._channel = grpc.aio.insecure_channel(f"unix:{socket_path}", _OPTIONS)
        self._stub = RuntimeServiceStub(self._channel)
        self._sandboxes: dict[str, Sandbox] = {}
        self._holders: dict[str, list[Sandbox]] = {}
        self._listing = asyncio.Lock()
        self._next_list: asyncio.Task[NotYet | None] | None = None
        self._listed_at, self._name = 0.0, ""

    async def holder(self, address: str) -> Sandbox | None:
        # containerd stops a sandbox before it frees the address, so one that still lives still holds it.
        if self._name == "containerd" and time.monotonic() < self._listed_at + LIST_LASTS:
            match self._holders.get(address):
                case [only] if await self.is_live(only):
                    return only
        return await self._listed_holder(address)

    async def is_live(self, sandbox: Sandbox) -> bool:
        try:
            return await self._status(sandbox.id) == sandbox
        except grpc.aio.AioRpcError as error:
            raise self._unsure(error) from None

    async def close(self) -> None:
        await self._channel.close()

    async def _listed_holder(self, address: str) -> Sandbox | None:
        """By a list that begins after this call. Calls that wait together share one."""
        self._next_list = self._next_list or asyncio.create_task(self._list_in_turn())
        if problem := await asyncio.shield(self._next_list):
            raise problem.again()
        holders = self._holders.get(address, [])
        if len(holders) > 1:
            # CRI-O frees an address before it marks the old sandbox as stopped.
            raise NotYet(f"two pods claim address {address}; ask again")
        if holders:
            return holders[0]
        # One that showed no address may have been caught too early, so the next list asks about it again.
        self._sandboxes = {key: each for key, each in self._sandboxes.items() if each.addresses}
        return None

    async def _list_in_turn(self) -> NotYet | None:
        async with self._listing:
            self._next_list, started = None, time.monotonic()
            try:
                await self._list()
            except grpc.aio.AioRpcError as error:
                return self._unsure(error)
            self._listed_at, self._name = started, self._name or await self._ask_name()
        return None

    async def _ask_name(self) -> str:
        with suppress(grpc.aio.AioRpcError):
            return (await self._stub.Version(cri.VersionRequest(), timeout=TIMEOUT)).runtime_name
        return ""

    async def _list(self) -> None:
        live = {item.id for item in (await self._stub.ListPodSandbox(_LIVE, timeout=TIMEOUT)).items}
        for sandbox_id in self._sandboxes.keys() - live:
            self._forget(self._sandboxes.pop(sandbox_id))
        new = list(live - self._sandboxes.keys())
        for start in range(0, len(new), _STATUSES_AT_ONCE):
            for sandbox in await asyncio.gather(*map(self._status, new[start : start + _STATUSES_AT_ONCE])):
                if sandbox:
                    self._sandboxes[sandbox.id] = sandbox
                    for address in sandbox.addresses:
                        self._holders.setdefault(address, []).append(sandbox)

    def _forget(self, sandbox: Sandbox) -> None:
        for address in sandbox.addresses:
            self._holders[address].remove(sandbox)
            if not self._holders[address]:
                del self._holders[address]

    async def _status(self, sandbox_id: str) -> Sandbox | None:
        request = cri.PodSandboxStatusRequest(pod_sandbox_id=sandbox_id)
        try:
            status = (await self._stub.PodSandboxStatus(request, timeout=TIMEOUT)).status
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                return None
            raise
        addresses = set()
        for text in (status.network.ip, *(each.ip for each in status.network.additional_ips)):
            with suppress(ValueError):
                addresses.add(canonical(text))
        return Sandbox(sandbox_id, status.metadata.uid, tuple(sorted(addresses))) if status.state == _READY else None

    def _unsure(self, error: grpc.aio.AioRpcError) -> NotYet:
        return NotYet(
            f"the container runtime at {self._path} did not say which pod is calling ({error.code().name}); "
            "ask again, or check node.runtime"
        )
