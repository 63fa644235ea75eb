"""What a JWT says of itself. Nothing here is verified, so it serves for advice and expiry only."""

import base64

import msgspec

from broker.core.credential import Secret


class UnverifiedClaims(msgspec.Struct):
    iss: str = "?"
    sub: str = "?"
    aud: str | list[str] = "?"
    exp: float = 0.0

    def to_register(self) -> str:
        audience = self.aud if isinstance(self.aud, str) else ", ".join(self.aud)
        return f"issuer {self.iss}, subject {self.sub} and audience {audience}"


def unverified_claims(token: Secret) -> UnverifiedClaims:
    try:
        payload = base64.urlsafe_b64decode(token.reveal().split(".")[1] + "==")
        return msgspec.json.decode(payload, type=UnverifiedClaims)
    except (IndexError, ValueError, msgspec.DecodeError, RecursionError):
        return UnverifiedClaims()
