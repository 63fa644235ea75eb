"""The real docker-registry, demanding tokens from an Acr."""

import gzip
import hashlib
import io
import json
import platform
import socket
import subprocess
import tarfile
import time
import urllib.request
from pathlib import Path

from tests.lab.clouds.acr import ISSUER

BUSYBOX = "/bin/busybox"
APPLETS = ("cat", "echo", "sh", "sleep", "true", "wget")
OCI = "application/vnd.oci.image"
PUSHER = "lab-pusher"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _busybox_layer():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        archive.add(BUSYBOX, "bin/busybox")
        for applet in APPLETS:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(link)
    return buffer.getvalue()


class Registry:
    """Runs inside a `with` block, which must lie within the Acr's."""

    def __init__(self, authority, acr, *, host=None, port=0):
        self.acr, self.host, self.port = acr, host or acr.host, port
        self.ca_file = authority.cert_file
        self.folder = Path(authority.folder) / f"registry-{id(self):x}"
        self.folder.mkdir()
        self.log_file = self.folder / "log"
        self._tls = authority.issue(self.folder.name, hosts=[self.host])
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=authority.client_context())
        )

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        return f"https://{self.address}"

    @property
    def pulls(self):
        """(who, repository) for each manifest request that the registry itself authorized."""
        lines = [line for line in self.log_file.read_text().split("\n")[:-1] if '"authorized request"' in line]
        return [
            (entry["auth.user.name"], entry["vars.name"])
            for entry in map(json.loads, lines)
            if "/manifests/" in entry["http.request.uri"] and entry["auth.user.name"] != PUSHER
        ]

    def push(self, name, command=("sleep", "86400")):
        """Push a busybox image as NAME[:TAG], and return the reference to pull."""
        repository, _, tag = name.partition(":")
        tag = tag or "latest"
        token = self.acr.access_token(PUSHER, self.address, [repository], ("pull", "push"))

        def send(method, url, data, media_type="application/octet-stream"):
            headers = {"Authorization": f"Bearer {token}", "Content-Type": media_type}
            with self._opener.open(urllib.request.Request(url, data, headers, method=method), timeout=30) as reply:
                return reply.headers["Location"]

        def upload(data, media_type):
            location = send("POST", f"{self.url}/v2/{repository}/blobs/uploads/", b"")
            send("PUT", f"{location}&digest={_digest(data)}", data)
            return {"mediaType": media_type, "digest": _digest(data), "size": len(data)}

        layer = _busybox_layer()
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            # The label gives each name its own image ID, so a runtime that has one must still pull the next.
            "config": {"Cmd": list(command), "Env": ["PATH=/bin"], "Labels": {"name": name}},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": upload(json.dumps(config).encode(), f"{OCI}.config.v1+json"),
            "layers": [upload(gzip.compress(layer, 1, mtime=0), f"{OCI}.layer.v1.tar+gzip")],
        }
        send("PUT", f"{self.url}/v2/{repository}/manifests/{tag}", json.dumps(manifest).encode(), manifest["mediaType"])
        return f"{self.address}/{repository}:{tag}"

    def _config(self):
        tls = {"certificate": str(self._tls.cert_file), "key": str(self._tls.key_file)}
        token = {"realm": self.acr.realm, "service": self.address, "issuer": ISSUER}
        return {
            "version": "0.1",
            "log": {"level": "info", "formatter": "json", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": self.address, "tls": tls},
            "auth": {"token": {**token, "rootcertbundle": str(self.acr.ca_file)}},
        }

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def __enter__(self):
        with socket.create_server((self.host, self.port)) as probe:
            self.port = probe.getsockname()[1]
        self.acr.services.add(self.address)
        config = self.folder / "config.yml"
        config.write_text(json.dumps(self._config()))
        with self.log_file.open("a") as log:
            self._process = subprocess.Popen(["docker-registry", "serve", config], stdout=log, stderr=log)
        deadline = time.monotonic() + 20
        while not self._listens():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"docker-registry did not start:\n{self.log_file.read_text()}")
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
