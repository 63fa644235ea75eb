"""HTTP on an accepted connection, for every door that speaks it."""

import asyncio
import logging
import math
import socket
from collections.abc import Awaitable, Callable
from typing import Generic

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from broker.core.errors import BadRequest, BrokerError, Denied, Limited, NotYet, explained
from broker.doors.listener import P

MAX_LINE_BYTES = 8190
MAX_HEADERS = 64
MAX_BODY_BYTES = 256 * 1024
# For a connection's first request, and for a body.
REQUEST_TIMEOUT = 10.0
IDLE_TIMEOUT = 75.0

STATUSES: dict[type[BrokerError], int] = {BadRequest: 400, Denied: 403, Limited: 429, NotYet: 503}
UPSTREAM_TROUBLE = 502

# aiohttp would log each malformed request, which lets any caller flood the log.
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def error_response(error: BrokerError, request: web.BaseRequest, status: int = 0) -> web.Response:
    status = status or STATUSES.get(type(error), UPSTREAM_TROUBLE)
    # The shims ask for text, which saves them a JSON parser.
    if request.headers.get("Accept") == "text/plain":
        response = web.Response(text=error.message, status=status)
    else:
        response = json_response({"error": error.result, "message": error.message}, status)
    return with_retry_after(response, error)


def with_retry_after(response: web.Response, error: BrokerError) -> web.Response:
    if error.retry_after:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    return response


def read_query(request: web.BaseRequest, spelling: Callable[[str], str] = str) -> dict[str, str]:
    if not request.query_string:
        return {}
    query = {spelling(key): text for key, text in request.query.items()}
    if len(query) != len(request.query):
        raise BadRequest("a parameter is given twice")
    return query


async def read_body(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            return await request.clone(client_max_size=MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise BadRequest(f"the body is over the limit of {MAX_BODY_BYTES >> 10} KiB") from None
    except (OSError, HttpProcessingError, web.RequestPayloadError):
        raise BadRequest(f"the body did not arrive whole within {REQUEST_TIMEOUT:g} s") from None


class _OneConnection(web.Server):
    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._handle = handle
        self._answering: web.BaseRequest | None = None
        self._answered: asyncio.Event | None = None
        super().__init__(
            self._answer,
            access_log=None,
            logger=_SILENT,
            keepalive_timeout=IDLE_TIMEOUT,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            max_headers=MAX_HEADERS,
            auto_decompress=False,
            lingering_time=1.0,
            # The cache finishes a mint whose caller has left, so nothing is lost.
            handler_cancellation=True,
        )
        self.closed = asyncio.Event()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        self._answering = request
        try:
            return await self._handle(request)
        finally:
            self._answering = None
            if self._answered:
                self._answered.set()

    async def wind_down(self) -> None:
        """Waits for our own work on a request, but hardly at all for a client that is slow to send or to read."""
        self.pre_shutdown()
        if self._answering and self._answering.content.is_eof():
            self._answered = asyncio.Event()
            await self._answered.wait()
        await self.shutdown(0.25)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.closed.set()

    async def closes_within(self, seconds: float) -> bool:
        try:
            await asyncio.wait_for(self.closed.wait(), seconds)
        except TimeoutError:
            return False
        return True


class HttpDoor(Generic[P]):
    """A subclass has a `name`, and answers in `handle`."""

    name: str

    async def handle(self, request: web.BaseRequest, peer: P) -> web.StreamResponse:
        raise NotImplementedError

    def refusal(self, error: Limited) -> bytes:
        head = f"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Length: {len(error.message)}"
        return f"{head}\r\n\r\n{error.message}".encode()

    async def serve(self, connection: socket.socket, peer: P) -> None:
        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            try:
                return await self.handle(request, peer)
            except BrokerError as error:
                return error_response(error, request)
            except Exception as error:
                return error_response(explained(error, door=self.name), request, 500)

        server = _OneConnection(handle)
        loop = asyncio.get_running_loop()
        transport, _ = await asyncio.shield(loop.connect_accepted_socket(server, connection))
        try:
            if not await server.closes_within(REQUEST_TIMEOUT):
                await self._serve_on(server)
        except asyncio.CancelledError:
            # A client that has only just connected is about to send its request.
            if not server.requests_count:
                await server.closes_within(0.5)
            await server.wind_down()
            raise
        finally:
            transport.abort()

    @staticmethod
    async def _serve_on(server: _OneConnection) -> None:
        """Until it closes or goes quiet, as a client does that never ends its request or reads its reply."""
        seen = 0
        while server.requests_count > seen:
            seen = server.requests_count
            if await server.closes_within(IDLE_TIMEOUT):
                return
