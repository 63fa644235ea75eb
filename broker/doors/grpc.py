"""The gRPC service `nodecred.v1.Broker`, with standard health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.timestamp_pb2 import Timestamp
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from broker.callers.peers import UnixPeer
from broker.core import log
from broker.core.caller import Peer
from broker.core.credential import Credential
from broker.core.errors import BadRequest, BrokerError, Denied, Limited, NotYet, SetupError, UpstreamError
from broker.core.minter import MINT_TIMEOUT
from broker.core.service import Service
from broker.core.source import Request
from broker.doors.grpc_relay import Relay
from broker.doors.http_server import REQUEST_TIMEOUT
from broker.proto import broker_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Broker"]
MAX_MESSAGE_BYTES = 64 * 1024
MAX_CALLS_PER_CONNECTION = 256
IDLE_TIMEOUT = 300

CODES: dict[type[BrokerError], grpc.StatusCode] = {
    BadRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Denied: grpc.StatusCode.PERMISSION_DENIED,
    Limited: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotYet: grpc.StatusCode.UNAVAILABLE,
    UpstreamError: grpc.StatusCode.UNAVAILABLE,
}

# A unary call, from its request message and its peer to its response message.
Call = Callable[[Any, Peer], Awaitable[Any]]
Reply = TypeVar("Reply", pb.GetCredentialResponse, pb.WatchCredentialResponse)


def timestamp(moment: float | None) -> Timestamp | None:
    return None if moment is None else Timestamp(seconds=int(moment))


def _reply(reply_type: type[Reply], credential: Credential) -> Reply:
    reply = reply_type(token=credential.token.reveal(), details=credential.details or None)
    reply.expires_at.seconds = int(credential.expires_at)
    return reply


async def _fail(context: Any, error: Exception) -> NoReturn:
    if isinstance(error, BrokerError):
        codes = (code for kind, code in CODES.items() if isinstance(error, kind))
        code, known = next(codes, grpc.StatusCode.FAILED_PRECONDITION), error
    else:
        log.unexpected(error, door="grpc")
        code, known = grpc.StatusCode.INTERNAL, BrokerError("the daemon failed unexpectedly; see its log")
    await context.abort(code, known.message, (("nodecred-error", known.result),))
    raise AssertionError("abort raises")


class GrpcServer:
    def __init__(self, service: Service, relay: Relay[UnixPeer], further_calls: dict[str, Call]) -> None:
        self._service, self._relay = service, relay
        self._server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
                ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
                ("grpc.server_handshake_timeout_ms", int(REQUEST_TIMEOUT * 1000)),
                ("grpc.max_connection_idle_ms", IDLE_TIMEOUT * 1000),
                # Bandwidth probing pings after each burst of calls, which buys nothing on a local socket.
                ("grpc.http2.bdp_probe", 0),
            ]
        )
        calls = {"GetCredential": self._get, **further_calls}
        handlers = {name: self._handler(name, self._unary(call)) for name, call in calls.items()}
        handlers["WatchCredential"] = self._handler("WatchCredential", self._watch)
        self._server.add_registered_method_handlers(SERVICE.full_name, handlers)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self) -> None:
        try:
            self._server.add_insecure_port(f"unix:{quote(str(self._relay.backend))}")
        except RuntimeError:
            raise SetupError(f"cannot listen on {self._relay.backend}; is private_dir's path too long?") from None
        await self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        # This turns new calls away, and would wait out its whole grace for a stalled client.
        draining = asyncio.ensure_future(self._server.stop(MINT_TIMEOUT))
        await self._service.wind_down()
        await asyncio.wait([draining], timeout=0.5)
        await self._server.stop(0)
        await draining

    @staticmethod
    def _handler(name: str, behaviour: Any) -> Any:
        method = SERVICE.methods_by_name[name]
        make = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        request_type, reply_type = getattr(pb, method.input_type.name), getattr(pb, method.output_type.name)

        def parse(data: bytes) -> Any:
            try:
                return request_type.FromString(data)
            except DecodeError:
                return BadRequest(f"the request is not a {method.input_type.full_name}")

        return make(behaviour, parse, reply_type.SerializeToString)

    def _unary(self, call: Call) -> Callable[[Any, Any], Awaitable[Any]]:
        async def behaviour(message: Any, context: Any) -> Any:
            try:
                return await call(_parsed(message), self._relay.peer(context.peer()))
            except Exception as error:
                await _fail(context, error)

        return behaviour

    async def _get(self, message: pb.GetCredentialRequest, peer: Peer) -> pb.GetCredentialResponse:
        credential = await self._service.get(Request("grpc", peer, message.name, message.params))
        return _reply(pb.GetCredentialResponse, credential)

    async def _watch(self, message: Any, context: Any) -> AsyncIterator[pb.WatchCredentialResponse]:
        try:
            request = Request("grpc", self._relay.peer(context.peer()), _parsed(message).name, dict(message.params))
            async with aclosing(self._service.watch(request)) as renewals:
                async for credential in renewals:
                    yield _reply(pb.WatchCredentialResponse, credential)
        except Exception as error:
            await _fail(context, error)


def _parsed(message: Any) -> Any:
    if isinstance(message, BadRequest):
        raise message
    return message
