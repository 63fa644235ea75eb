"""The `Join` stream: a nonce, a proof, and a token for the name that the proof shows."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from prometheus_client import Counter

from broker.attest.base import NONCE_BYTES, AttestedNode, Attestor, Claim, Rejected
from broker.core import log
from broker.core.errors import BrokerError, UpstreamError
from broker.core.formats import OBJECT_NAME
from broker.issuer.tokens import Tokens
from broker.proto import issuer_pb2, issuer_pb2_grpc
from broker.proto.issuer_pb2 import JoinRequest, JoinResponse

MAX_PROOF_BYTES = 64 * 1024
# A nonce dies with its stream, so this is also how long a proof can be good for.
STREAM_TIMEOUT = 15.0

JOINS = Counter("nodecred_issuer_joins", "Join streams that ended.", ["attestor", "result", "reason"])

Stream = grpc.aio.ServicerContext[JoinRequest, JoinResponse]


class Join(issuer_pb2_grpc.IssuerServicer):
    def __init__(self, attestors: Sequence[tuple[str, Attestor]], tokens: Tokens) -> None:
        self._attestors, self._tokens = attestors, tokens

    async def Join(self, request_iterator: AsyncIterator[JoinRequest], context: Any) -> None:  # type: ignore[override]
        about = {"attestor": "none", "address": context.peer()}
        try:
            token = await self._admit_in_time(context, about)
        except BrokerError as error:
            refused = isinstance(error, Rejected)
            _record(about, "denied" if refused else "error", getattr(error, "reason", error.result), error.message)
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED if refused else grpc.StatusCode.UNAVAILABLE, error.message
            )
        else:
            _record(about, "ok", "attested", "")
            await context.write(JoinResponse(token=token))

    async def _admit_in_time(self, stream: Stream, about: dict[str, str]) -> issuer_pb2.BootstrapToken:
        try:
            async with asyncio.timeout(STREAM_TIMEOUT):
                return await self._admit(stream, about)
        except TimeoutError:
            raise UpstreamError(f"the join took over {STREAM_TIMEOUT:g} s") from None
        except BrokerError:
            raise
        except Exception as error:
            log.unexpected(error)
            raise BrokerError("the issuer failed unexpectedly; see its log") from None

    async def _admit(self, stream: Stream, about: dict[str, str]) -> issuer_pb2.BootstrapToken:
        async def challenge(question: bytes) -> bytes:
            return (await _exchange(stream, JoinResponse(challenge=question), "answer")).answer

        nonce = secrets.token_bytes(NONCE_BYTES)
        proof = (await _exchange(stream, JoinResponse(nonce=nonce), "proof")).proof
        if OBJECT_NAME.parse(proof.node_name) != proof.node_name:
            raise Rejected.because("malformed", f"the node's name must be {OBJECT_NAME.description}, in lower case")
        about["node"] = proof.node_name
        node = await self._attest(proof.kind, Claim(proof.node_name, nonce, proof.evidence, challenge), about)
        about["machine"] = node.machine
        about["token_id"], token = await self._tokens.mint(node)
        return issuer_pb2.BootstrapToken(token=token.reveal(), lifetime_seconds=self._tokens.lifetime)

    async def _attest(self, kind: str, claim: Claim, about: dict[str, str]) -> AttestedNode:
        rejection = Rejected.because("unknown_kind", "this issuer has no attestor for that kind of proof")
        for attestor in (attestor for its_kind, attestor in self._attestors if its_kind == kind):
            about["attestor"] = kind
            try:
                return await attestor.verify(claim)
            except Rejected as error:
                # A revocation holds, whatever another inventory says.
                if error.reason == "revoked":
                    raise
                rejection = error
        raise rejection


async def _exchange(stream: Stream, step: JoinResponse, expected: str) -> JoinRequest:
    await stream.write(step)
    reply = await stream.read()
    if not isinstance(reply, JoinRequest) or reply.WhichOneof("step") != expected:
        raise Rejected.because("malformed", f"expected the node's {expected}")
    return reply


def _record(about: dict[str, str], result: str, reason: str, detail: str) -> None:
    JOINS.labels(about["attestor"], result, reason).inc()
    log.audit("join", **about, result=result, reason=reason, detail=detail)
