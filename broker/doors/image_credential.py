from aiohttp import web

from broker.callers.peers import UnixPeer
from broker.callers.pods import Pods
from broker.core.clock import Clock
from broker.core.service import Service


class ImageCredentials:
    def __init__(self, service: Service, pods: Pods, clock: Clock) -> None:
        pass

    async def route(self, request: web.BaseRequest, peer: UnixPeer, name: str) -> web.Response:
        """POST /v1/image/NAME"""
        raise NotImplementedError
