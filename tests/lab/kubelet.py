"""A real kubelet that gets and renews its certificate, and does nothing else. It needs no root."""

import contextlib
import json
import os
import socket
import threading
from pathlib import Path

from cryptography import x509

from tests.lab import launch
from tests.lab.cluster import flags, unique
from tests.lab.processes import Process
from tests.lab.tools import tool

SETTINGS = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "rotateCertificates": True,
    "healthzPort": 0,
    "failSwapOn": False,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "featureGates": {"KubeletInUserNamespace": True},
}


class Kubelet:
    """Enter it, then call `start_kubelet`. `settings` are laid over its KubeletConfiguration."""

    _own_settings = (("enableServer", False), ("runtimeRequestTimeout", "24h"))

    def __init__(self, cluster, folder, name=None, *, settings=None):
        self.cluster, self.folder, self.name = cluster, Path(folder), name or unique("node")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.kubeconfig = self.folder / "kubelet.kubeconfig"
        self.cert_file = self.folder / "pki/kubelet-client-current.pem"
        self.runtime_socket = self.folder / "runtime.sock"
        self.settings = {**SETTINGS, **dict(self._own_settings), **(settings or {})}
        self.process = None

    def __enter__(self):
        self._runtime = socket.create_server(str(self.runtime_socket), family=socket.AF_UNIX)
        threading.Thread(target=_stall, args=[self._runtime], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop_kubelet()
        self._runtime.shutdown(socket.SHUT_RDWR)
        self._runtime.close()
        self.runtime_socket.unlink()

    def command(self, *, bootstrap_kubeconfig=None, kubeconfig=None, extra_args=()):
        """Writes the kubelet's config and gives its command line.

        With a bootstrap kubeconfig the kubelet writes `self.kubeconfig` itself. `kubeconfig` takes that file's place.
        With neither, and no file from an earlier start, it gets a ready-made certificate.
        """
        if kubeconfig:
            self.kubeconfig = Path(kubeconfig)
        elif not bootstrap_kubeconfig and not self.kubeconfig.exists():
            self.kubeconfig.write_text(self.cluster.node_kubeconfig(self.name).read_text())
        config = self.folder / "kubelet.json"
        config.write_text(json.dumps(self.settings))
        chosen = flags(
            config=config,
            kubeconfig=self.kubeconfig,
            cert_dir=self.cert_file.parent,
            root_dir=self.folder / "kubelet",
            hostname_override=self.name,
            container_runtime_endpoint=f"unix://{self.runtime_socket}",
            **({"bootstrap_kubeconfig": bootstrap_kubeconfig} if bootstrap_kubeconfig else {}),
        )
        return [str(word) for word in (tool("kubelet"), *chosen, *extra_args)]

    def start_kubelet(self, *, env=None, **options):
        """Takes the options of `command`, and does not wait."""
        self.stop_kubelet()
        self.process = Process(self._confine(self.command(**options)), self.folder / "kubelet.log", env).start()
        return self

    def stop_kubelet(self):
        if self.process:
            self.process.kill()

    def certificate(self):
        """The current client certificate, or None."""
        with contextlib.suppress(FileNotFoundError):
            return x509.load_pem_x509_certificate(self.cert_file.read_bytes())

    def wait_certificate(self, other_than=None, timeout=60):
        def new_certificate():
            certificate = self.certificate()
            return certificate != other_than and certificate

        return self.process.wait_for(new_certificate, f"{self.name} to get a certificate", timeout)

    def _confine(self, argv):
        return launch.command(launch.as_node, "", *argv) if os.geteuid() == 0 else argv


def _stall(listener):
    """A kubelet exits when it finds no runtime, but waits for one that opens HTTP/2 and then says nothing."""
    empty_settings_frame = b"\0\0\0\4\0\0\0\0\0"
    with contextlib.ExitStack() as connections, contextlib.suppress(OSError):
        while True:
            connection = connections.enter_context(listener.accept()[0])
            with contextlib.suppress(OSError):
                connection.sendall(empty_settings_frame)
