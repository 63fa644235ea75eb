"""The issuer's config."""

import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from broker.attest.base import AttestorConfig
from broker.core.errors import SetupError
from broker.core.files import read_text
from broker.core.formats import Address
from broker.core.settings import Between, Duration, InputFile, Section


class IssuerSettings(Section):
    """Where the issuer listens, and how it reaches the API server."""

    cert_file: InputFile
    key_file: InputFile
    listen: Address = "0.0.0.0:9443"
    kubeconfig: InputFile | None = None  # default: in-cluster
    token_lifetime: Annotated[Duration, Between("3s", "1h")] = Duration("5m")
    metrics: Address = "127.0.0.1:9739"

    def secret_files(self) -> Iterable[Path]:
        return [self.key_file]

    def read_key_pair(self) -> tuple[bytes, bytes]:
        """The key and the certificate chain, which are known to belong together."""
        pair = read_text(self.key_file).encode(), read_text(self.cert_file).encode()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError:
            raise SetupError(f"{self.cert_file} and {self.key_file} are not a PEM certificate and its key") from None
        return pair


class IssuerConfig(Section):
    """The config of `nodecred issuer`."""

    issuer: IssuerSettings
    attestors: Annotated[tuple[AttestorConfig, ...], msgspec.Meta(min_length=1)]
