"""usage: NODECRED_POD=NAMESPACE/POD nodecred-askpass PROMPT

An SSH_ASKPASS program: prints the password of the pod's VM. It answers no other question.

  NODECRED_POD=ios/build-42 SSH_ASKPASS=nodecred-askpass SSH_ASKPASS_REQUIRE=force ssh builder@192.168.64.2
"""

import os
import sys

from nodecred_plugins import daemon


def _run() -> bytes:
    if sys.argv[1:] in (["-h"], ["--help"]):
        return __doc__.rstrip().encode()
    if len(sys.argv) != 2:
        raise daemon.Failure(__doc__.partition("\n")[0])
    # ssh sets this for a yes-or-no question, and for a notice.
    if os.environ.get("SSH_ASKPASS_PROMPT") in ("confirm", "none"):
        raise daemon.Failure("only a password prompt is answered, not a request to confirm")
    names = os.environ.get("NODECRED_POD", "").split("/")
    if len(names) != 2:
        raise daemon.Failure("set NODECRED_POD to NAMESPACE/POD")
    return daemon.post("askpass", names, os.fsencode(sys.argv[1]))


def main() -> None:
    daemon.finish("nodecred-askpass", _run)
