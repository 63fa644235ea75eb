"""Turns a connection into a peer, which says at each request who the caller is now."""

import socket
from pathlib import Path

from broker.callers import process
from broker.callers.cgroups import Container
from broker.callers.pods import Pods
from broker.core.caller import Caller, HostProcess, Stranger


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
        return await pods.wait_for(lambda: index.get(key), "the calling pod")


class AnonymousPeer:
    """A TCP client of a port that serves no credential."""

    on_host = False

    def __init__(self, connection: socket.socket) -> None:
        self.origin: str = connection.getpeername()[0]

    async def identify(self) -> Caller:
        return Stranger("on a port that identifies nobody")


class Peers:
    def __init__(self, pods: Pods, runtime_socket: Path) -> None:
        self._pods, self._runtime_socket = pods, runtime_socket

    def on_unix_socket(self, connection: socket.socket) -> UnixPeer:
        return UnixPeer(connection, self._pods)

    def on_metadata_port(self, connection: socket.socket) -> AnonymousPeer:
        return AnonymousPeer(connection)

    async def close(self) -> None:
        pass
