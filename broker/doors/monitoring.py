"""The metrics address. Anyone who can reach it may read it, so it serves no secret."""

from collections.abc import Awaitable, Callable, Mapping

import prometheus_client
from aiohttp import web

from broker.callers.peers import AnonymousPeer
from broker.doors.http_server import HttpDoor, json_response

# Each would double the series, and no alert needs them.
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

Document = Callable[[], Awaitable[object]]


class Monitoring(HttpDoor[AnonymousPeer]):
    name = "metrics"

    def __init__(self, unready: Callable[[], str], documents: Callable[[], Mapping[str, Document]] = dict) -> None:
        """`unready` says why the process cannot serve, or "". `documents` are further public JSON, by path."""
        self._unready, self._documents = unready, documents

    async def handle(self, request: web.BaseRequest, peer: AnonymousPeer) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="only GET\n")
        if request.path == "/metrics":
            content_type = "text/plain; version=0.0.4; charset=utf-8"
            return web.Response(body=prometheus_client.generate_latest(), headers={"Content-Type": content_type})
        if request.path in ("/healthz", "/readyz"):
            problem = request.path == "/readyz" and self._unready()
            return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")
        if document := self._documents().get(request.path):
            return json_response(await document())
        return web.Response(status=404, text="try /metrics, /healthz or /readyz\n")
