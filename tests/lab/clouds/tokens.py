"""Signing and checking RS256 tokens."""

import asyncio
import secrets
import threading
import time
from datetime import UTC, datetime, timedelta

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.lab import pki


def rsa_key():
    return rsa.generate_private_key(65537, 2048)


def audiences(claims):
    audience = claims.get("aud", [])
    return audience if isinstance(audience, list) else [audience]


def unverified_claims(token):
    return jwt.decode(token, options={"verify_signature": False})


def _decode(token, keys):
    key = keys.get(jwt.get_unverified_header(token).get("kid"))
    if key is None:
        raise jwt.InvalidSignatureError("no such signing key")
    return jwt.decode(token, key, ["RS256"], options={"verify_aud": False, "require": ["exp"]})


class Signer:
    """An issuer's keys. On its own it can play a cluster that signs service account tokens."""

    def __init__(self):
        self.rotate(keep_old=False)

    def rotate(self, *, keep_old=True):
        self._current = kid, key = secrets.token_hex(20), rsa_key()
        self._keys = {**(self._keys if keep_old else {}), kid: key}

    def sign(self, claims, lifetime=3600):
        """CLAIMS win over the times that this adds."""
        (kid, key), now = self._current, int(time.time())
        return jwt.encode({"iat": now, "exp": now + int(lifetime), **claims}, key, "RS256", {"kid": kid})

    def verify(self, token):
        return _decode(token, {kid: key.public_key() for kid, key in self._keys.items()})

    def jwks(self):
        def public(kid, key):
            numbers = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
            return {"kty": "RSA", "alg": "RS256", "use": "sig", "kid": kid, "n": numbers["n"], "e": numbers["e"]}

        return {"keys": [public(kid, key) for kid, key in self._keys.items()]}

    def certificates(self):
        def wrap(kid, key):
            name, now, day = pki.subject(kid), datetime.now(UTC), timedelta(days=1)
            builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

        return {kid: wrap(kid, key) for kid, key in self._keys.items()}


class KeysUnreachable(Exception):
    pass


class TrustedKeys:
    """Another issuer's JWKS, or a function that fetches it. As in the clouds, only an unknown key ID refetches."""

    def __init__(self, jwks):
        self._fetch = jwks if callable(jwks) else lambda: jwks
        self._keys = {}
        self._fetching = threading.Lock()

    def _learn(self, kid):
        with self._fetching:
            if kid in self._keys:
                return
            try:
                jwks = self._fetch()
            except Exception as error:
                raise KeysUnreachable(str(error)) from error
            self._keys = {key["kid"]: jwt.PyJWK(key).key for key in jwks["keys"] if key["kty"] == "RSA"}

    async def verify(self, token):
        if (kid := jwt.get_unverified_header(token).get("kid")) not in self._keys:
            await asyncio.to_thread(self._learn, kid)
        return _decode(token, self._keys)


class TokenCache:
    """Metadata services hand out one token again and again, so asking anew need not give a later expiry."""

    def __init__(self):
        self.reuse = 0.5  # the part of a token's life for which it is served; 0 mints every time
        self._tokens = {}

    def get(self, key, lifetime, mint):
        """A token, and when it was minted."""
        token, minted = self._tokens.get((key, lifetime), (None, 0))
        if time.time() >= minted + lifetime * self.reuse:
            minted = int(time.time())
            token = mint()
            self._tokens[key, lifetime] = token, minted
        return token, minted
