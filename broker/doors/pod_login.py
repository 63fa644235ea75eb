from collections.abc import Callable

from aiohttp import web

from broker.callers.peers import UnixPeer
from broker.callers.pods import Pods
from broker.core.caller import Peer
from broker.core.service import Service
from broker.proto import broker_pb2 as pb


class PodLogins:
    def __init__(self, service: Service, pods: Pods, default: Callable[[], str | None]) -> None:
        pass

    async def call(self, message: pb.GetPodLoginRequest, peer: Peer) -> pb.GetPodLoginResponse:
        raise NotImplementedError

    async def route(self, request: web.BaseRequest, peer: UnixPeer, rest: str) -> web.Response:
        """GET /v1/pods/NAMESPACE/POD/login"""
        raise NotImplementedError

    async def askpass_route(self, request: web.BaseRequest, peer: UnixPeer, rest: str) -> web.Response:
        """POST /v1/askpass/NAMESPACE/POD"""
        raise NotImplementedError
