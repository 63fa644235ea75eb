"""Turns a connection into a peer, which says at each request who the caller is now."""

import socket
from pathlib import Path

from msgspec.structs import replace

from broker.callers import process
from broker.callers.cgroups import Container
from broker.callers.pods import Pods
from broker.callers.runtime import Runtime, Sandbox, canonical
from broker.core.caller import Caller, HostProcess, Stranger
from broker.core.errors import NotYet


class UnixPeer:
    """The kernel is asked once, at accept. The pod is looked up each time, since its labels can change."""

    def __init__(self, connection: socket.socket, pods: Pods) -> None:
        self._place, self._parent_pid = process.inspect(connection)
        self._pods = pods
        self.on_host = isinstance(self._place, HostProcess)

    @property
    def origin(self) -> str:
        """What its connections are counted under."""
        place = self._place
        if isinstance(place, Container):
            return place.pod_uid or place.id
        return f"uid:{place.uid}" if isinstance(place, HostProcess) else place.key

    @property
    def group(self) -> str:
        if isinstance(self._place, HostProcess):
            return "root" if self._place.uid == 0 else "host users"
        return "pods" if isinstance(self._place, Container) else "strangers"

    def parent(self) -> tuple[int, str] | None:
        """The process that ran this one, such as the kubelet that ran a shim."""
        started = process.start_time(self._parent_pid)
        return (self._parent_pid, started) if started else None

    async def identify(self) -> Caller:
        place, pods = self._place, self._pods
        if not isinstance(place, Container):
            return place
        if not pods.watched:
            return Stranger("in a container, and this daemon watches no pods", self.origin)
        index, key = (pods.by_uid, place.pod_uid) if place.pod_uid else (pods.by_container, place.id)
        return replace(await pods.wait_for(lambda: index.get(key), "the calling pod"), calling_container=place.id)


class AddressPeer:
    """A client of the metadata port. Its connection belongs to one sandbox, and is of no use once that has stopped."""

    on_host, group = False, "pods"

    def __init__(self, connection: socket.socket, pods: Pods, runtime: Runtime) -> None:
        self.origin = canonical(connection.getpeername()[0])
        self._from_node = self.origin == canonical(connection.getsockname()[0])
        self._pods, self._runtime = pods, runtime
        self._sandbox: Sandbox | None = None

    async def identify(self) -> Caller:
        if self._from_node:
            return self._stranger("on the node's own network, which must use the Unix sockets")
        if not self._pods.watched:
            return self._stranger("unknown, since this daemon watches no pods")
        if self._sandbox and not await self._runtime.is_live(self._sandbox):
            return self._stranger("on a connection that a stopped pod opened")
        self._sandbox = sandbox = self._sandbox or await self._runtime.holder(self.origin)
        if not sandbox:
            raise NotYet(f"no running pod on this node has address {self.origin}; a host-network pod needs the sockets")
        pod = await self._pods.wait_for(lambda: self._pods.by_uid.get(sandbox.pod_uid), "the calling pod")
        return self._stranger("shared by all host-network pods") if pod.host_network else pod

    def _stranger(self, why: str) -> Stranger:
        return Stranger(f"address {self.origin}, {why}", self.origin)


class AnonymousPeer:
    """A TCP client of a port that serves no credential."""

    on_host, group = False, "strangers"

    def __init__(self, connection: socket.socket) -> None:
        self.origin: str = connection.getpeername()[0]

    async def identify(self) -> Caller:
        return Stranger("on a port that identifies nobody")


class Peers:
    def __init__(self, pods: Pods, runtime_socket: Path) -> None:
        self._pods, self._runtime_socket = pods, runtime_socket
        self._runtime: Runtime | None = None

    def on_unix_socket(self, connection: socket.socket) -> UnixPeer:
        return UnixPeer(connection, self._pods)

    def on_metadata_port(self, connection: socket.socket) -> AddressPeer:
        self._runtime = self._runtime or Runtime(self._runtime_socket)
        return AddressPeer(connection, self._pods, self._runtime)

    async def close(self) -> None:
        if self._runtime:
            await self._runtime.close()
