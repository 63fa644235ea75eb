"""What a JWT says of itself. Nothing here is verified, so it never decides who a caller is."""

import base64

import msgspec

from broker.core.credential import Secret
from broker.core.errors import GARBAGE


class _Account(msgspec.Struct, frozen=True):
    uid: str = ""


class _Kubernetes(msgspec.Struct, frozen=True):
    serviceaccount: _Account = _Account()


class UnverifiedClaims(msgspec.Struct):
    iss: str = "?"
    sub: str = "?"
    aud: str | list[str] = "?"
    exp: float = 0.0
    kubernetes: _Kubernetes = msgspec.field(default=_Kubernetes(), name="kubernetes.io")

    def to_register(self) -> str:
        audience = self.aud if isinstance(self.aud, str) else ", ".join(self.aud)
        return f"issuer {self.iss}, subject {self.sub} and audience {audience}"


def unverified_claims(token: Secret) -> UnverifiedClaims:
    try:
        payload = base64.urlsafe_b64decode(token.reveal().split(".")[1] + "==")
        return msgspec.json.decode(payload, type=UnverifiedClaims)
    except (*GARBAGE, IndexError, ValueError):
        return UnverifiedClaims()
