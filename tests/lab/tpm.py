"""A real software TPM, on two loopback ports. It needs no root."""

import importlib.util
import socket
from pathlib import Path

import pytest

from tests.lab.processes import Process, free_port
from tests.lab.tools import system_tool


class SoftwareTpm(Process):
    """Its keys are in its folder, so after a restart it is the same TPM."""

    def __init__(self, folder):
        swtpm = system_tool("swtpm", "swtpm")
        if not importlib.util.find_spec("tpm2_pytss"):
            pytest.skip(
                "needs the tpm extra: run `sudo apt-get install libtss2-dev pkg-config && make .venv/.with-tpm`"
            )
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.port = _free_pair()
        self.tcti = f"swtpm:host=127.0.0.1,port={self.port}"
        self.attest = {"kind": "tpm", "tcti": self.tcti}
        ports = ["--server", f"type=tcp,port={self.port}", "--ctrl", f"type=tcp,port={self.port + 1}"]
        state = ["--tpmstate", f"dir={folder}", "--flags", "not-need-init,startup-clear"]
        super().__init__([swtpm, "socket", "--tpm2", *ports, *state], folder / "swtpm.log")

    def start(self):
        super().start()
        self.wait_for(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True, "swtpm to listen")
        return self


def _free_pair():
    """Its clients expect the control port right after the command port."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", (port := free_port()) + 1)):
                return port
