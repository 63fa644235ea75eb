"""`check-config`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def check_config(file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    """Check a node's or an issuer's config, offline. Exits with 0 or 2.

    \b
    Example:
      nodecred check-config /etc/nodecred/config.toml && systemctl reload nodecred
    """
    from broker.config.load import load
    from broker.config.node import NodeConfig

    config = load(file)
    if isinstance(config, NodeConfig):
        for warning in config.warnings():
            print(f"nodecred: warning: {warning}", file=sys.stderr)
        print(f"{file} is a valid node config")
    else:
        config.issuer.read_key_pair()
        for attestor in config.attestors:
            attestor.build()
        print(f"{file} is a valid issuer config")
