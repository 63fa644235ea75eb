"""`serve` and `issuer`."""

import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from broker.cli.common import DEFAULT_CONFIG
from broker.core.errors import SetupError

if TYPE_CHECKING:
    from broker.config.node import NodeConfig


def serve(
    config: Annotated[Path | None, typer.Option(help=f"The node's config. [default: {DEFAULT_CONFIG}]")] = None,
    dev: Annotated[bool, typer.Option("--dev", help="Serve one local-jwt credential, dev, to this user.")] = False,
) -> None:
    """Run the node daemon. SIGHUP reloads its config.

    \b
    Examples:
      nodecred serve --config /etc/nodecred/config.toml
      nodecred serve --dev
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from broker.config.load import load_node
    from broker.daemon import process
    from broker.daemon.node import NodeDaemon

    if dev and config:
        raise SetupError("--dev takes no config; give --dev or --config")
    file = None if dev else (config or DEFAULT_CONFIG).absolute()
    loaded, on_ready = (load_node(file), lambda metrics: None) if file else _dev_mode()
    sys.exit(process.run("daemon", lambda jobs: NodeDaemon(loaded, file, jobs).run(on_ready)))


def issuer(config: Annotated[Path, typer.Option(help="The issuer's config.")]) -> None:
    """Run the issuer, which attests nodes and approves their CSRs.

    \b
    Example:
      nodecred issuer --config /etc/nodecred/issuer.toml
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from broker.config.load import load_issuer
    from broker.daemon import process
    from broker.daemon.issuer import IssuerDaemon

    loaded = load_issuer(config)
    sys.exit(process.run("issuer", lambda jobs: IssuerDaemon(loaded, jobs, config.absolute()).run()))


def _dev_mode() -> tuple["NodeConfig", Callable[[str], None]]:
    from broker.client import DEFAULT_DIR
    from broker.config.node import NodeConfig, NodeSettings
    from broker.core.policy import Rule
    from broker.sources.local_jwt import LocalJwt

    given = os.environ.get("NODECRED_DIR")
    folder = Path(given or (DEFAULT_DIR if os.geteuid() == 0 else tempfile.mkdtemp(prefix="nodecred-"))).absolute()
    node = NodeSettings("dev", folder, folder / "private", folder / "state", metrics="127.0.0.1:0")
    credential = LocalJwt(kind="local-jwt", allow=(Rule(uid=os.geteuid()),))

    def print_next_steps(metrics: str) -> None:
        steps = [
            f"export NODECRED_DIR={shlex.quote(str(folder))}",
            "nodecred get dev",
            "nodecred-exec dev",
            "nodecred status",
            f"curl http://{metrics}/.well-known/jwks.json",
        ]
        print("\nServing the credential dev. In another terminal:\n", *steps, sep="\n  ", end="\n\n", flush=True)

    return NodeConfig(node, credentials={"dev": credential}), print_next_steps
