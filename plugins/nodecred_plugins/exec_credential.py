"""usage: nodecred-exec NAME

A client-go exec-credential plugin: prints the credential NAME as an ExecCredential.
`nodecred kubeconfig NAME --server URL --ca-file FILE` prints a kubeconfig that uses it.
"""

import os

from nodecred_plugins import daemon


def _run() -> bytes:
    return daemon.post_for_json("exec", daemon.credential_name(__doc__), os.environb.get(b"KUBERNETES_EXEC_INFO", b""))


def main() -> None:
    daemon.finish("nodecred-exec", _run)
