"""usage: nodecred-image NAME

A kubelet image credential provider: reads a CredentialProviderRequest on stdin, and prints the login that
the credential NAME gives for its image. To try one:

  echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderRequest",
         "image": "example.azurecr.io/app"}' | nodecred-image acr
"""

import sys

from nodecred_plugins import daemon


def _run() -> bytes:
    name = daemon.credential_name(__doc__)
    if sys.stdin is None or sys.stdin.isatty():
        raise daemon.Failure("it reads the kubelet's request on stdin; see nodecred-image --help")
    return daemon.post_for_json("image", name, sys.stdin.buffer.read(daemon.MAX_INPUT_BYTES + 1))


def main() -> None:
    daemon.finish("nodecred-image", _run)
