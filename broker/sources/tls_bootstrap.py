"""`tls-bootstrap`: a bootstrap token that is good for this node's name only."""

import asyncio
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import grpc
import msgspec

from broker.attest.base import ProverConfig
from broker.core.credential import Credential, Secret
from broker.core.errors import Refused, UpstreamError
from broker.core.files import read_text
from broker.core.formats import Address
from broker.core.settings import InputFile, Upstream
from broker.core.source import Order, Source
from broker.proto import issuer_pb2, issuer_pb2_grpc
from broker.sources.base import Context, SourceConfig

REPLICA_TIMEOUT = 5.0
_TOKEN = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")


class TlsBootstrap(SourceConfig):
    """A short-lived bootstrap token from an issuer, in return for proof of which machine this is."""

    issuers: Annotated[tuple[Address, ...], msgspec.Meta(min_length=1, max_length=16)]
    ca_file: InputFile
    attest: ProverConfig

    def build(self, context: Context) -> Source:
        return TlsBootstrapSource(self, context)

    def upstreams(self) -> Iterable[Upstream]:
        return [*(Upstream(f"grpcs://{address}", self.ca_file) for address in self.issuers), *self.attest.upstreams()]

    def secret_files(self) -> Iterable[Path]:
        return self.attest.secret_files()


class TlsBootstrapSource(Source):
    on_demand = True

    def __init__(self, config: TlsBootstrap, context: Context) -> None:
        self._config, self._context = config, context
        self._prover = config.attest.build()

    async def mint(self, order: Order) -> Credential:
        problems = []
        for address in random.sample(self._config.issuers, len(self._config.issuers)):
            try:
                async with asyncio.timeout(REPLICA_TIMEOUT):
                    return await self._join(address)
            except TimeoutError:
                problems.append(f"{address}: no answer in {REPLICA_TIMEOUT:g} s")
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                    raise Refused(f"issuer {address} refused this node: {error.details()}") from None
                problems.append(f"{address}: {error.details()}")
        raise UpstreamError(f"no issuer could serve ({'; '.join(problems)}); see nodecred doctor")

    async def _join(self, address: str) -> Credential:
        name, started = self._context.node_name, self._context.clock.now()
        trust = grpc.ssl_channel_credentials(read_text(self._config.ca_file).encode())
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.secure_channel(f"dns:///{address}", trust, options) as channel:
            stream = issuer_pb2_grpc.IssuerStub(channel).Join()
            async for step in stream:
                if step.HasField("nonce"):
                    evidence = await self._prover.prove(name, step.nonce)
                    proof = issuer_pb2.Proof(kind=self._config.attest.kind, node_name=name, evidence=evidence)
                    await stream.write(issuer_pb2.JoinRequest(proof=proof))
                elif step.HasField("challenge"):
                    await stream.write(issuer_pb2.JoinRequest(answer=await self._prover.answer(step.challenge)))
                elif _TOKEN.fullmatch(step.token.token):
                    return Credential(Secret(step.token.token), started + step.token.lifetime_seconds)
        raise UpstreamError(f"issuer {address} sent no bootstrap token")
