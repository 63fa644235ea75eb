"""The two halves of attestation, and the registries of their kinds."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from broker.core.errors import Denied, UpstreamError
from broker.core.settings import Kinded

NONCE_BYTES = 32


@dataclass(frozen=True)
class Claim:
    """What a node says. Nothing in it is verified, except that the name is well formed."""

    name: str
    nonce: bytes  # the issuer's own, from this stream
    evidence: bytes
    # Sends the node a challenge, and returns its answer.
    challenge: Callable[[bytes], Awaitable[bytes]]


@dataclass(frozen=True)
class AttestedNode:
    """Only an attestor makes one."""

    name: str
    # Which machine proved it, for the audit log.
    machine: str


class Rejected(Denied):
    """`reason` is one of a few fixed words, for a metric's label."""

    reason = ""

    @classmethod
    def because(cls, reason: str, message: str) -> "Rejected":
        rejection = cls(message)
        rejection.reason = reason
        return rejection


class Prover(ABC):
    """The node's half."""

    @abstractmethod
    async def prove(self, name: str, nonce: bytes) -> bytes: ...

    async def answer(self, challenge: bytes) -> bytes:
        raise UpstreamError("the issuer sent a challenge that this kind of proof does not have")


class Attestor(ABC):
    """The issuer's half."""

    @abstractmethod
    async def verify(self, claim: Claim) -> AttestedNode:
        """Raises `Rejected` for a bad proof, and `UpstreamError` if it cannot tell."""


class ProverConfig(Kinded):
    kinds: ClassVar[Mapping[str, str]] = {"ssh-host-key": "broker.attest.ssh_host_key:HostKeyProof"}

    def build(self) -> Prover:
        raise NotImplementedError


class AttestorConfig(Kinded):
    kinds: ClassVar[Mapping[str, str]] = {"ssh-host-key": "broker.attest.ssh_host_key:HostKeys"}

    def build(self) -> Attestor:
        """Makes no network call, and raises `SetupError` for a file that it cannot use."""
        raise NotImplementedError
