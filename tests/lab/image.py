"""The one container image of the lab: busybox, built on the spot."""

import functools
import hashlib
import io
import json
import platform
import tarfile

import requests

from tests.lab.processes import run
from tests.lab.tools import system_tool

IMAGE = "lab.local/busybox:1"
# A bare `sleep` as process 1 would ignore SIGTERM.
IDLE = ["/bin/sh", "-c", "trap exit TERM; sleep 86400 & wait"]


def write_archive(path):
    """For `ctr images import`."""
    manifest = json.dumps([{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]).encode()
    with tarfile.open(path, "w") as archive:
        for name, content in (("layer.tar", _layer()), ("config.json", _config()), ("manifest.json", manifest)):
            _add(archive, name, content)
    return path


def push(registry_url, repository, tag="1", **request_options):
    """Uploads the image to a registry. The options, such as `auth` and `verify`, go to requests."""

    def send(method, url, **options):
        response = requests.request(method, url, timeout=30, **options, **request_options)
        response.raise_for_status()
        return response

    def upload(kind, content):
        location = send("POST", f"{base}/blobs/uploads/").headers["Location"]
        send("PUT", requests.compat.urljoin(base, location), params={"digest": _digest(content)}, data=content)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": _digest(content), "size": len(content)}

    base, kind = f"{registry_url}/v2/{repository}", "application/vnd.oci.image.manifest.v1+json"
    config, layer = upload("config.v1+json", _config(f"{repository}:{tag}")), upload("layer.v1.tar", _layer())
    manifest = {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]}
    send("PUT", f"{base}/manifests/{tag}", data=json.dumps(manifest), headers={"Content-Type": kind})


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _config(name=IMAGE):
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        # The label gives each name an image ID of its own.
        "config": {"Cmd": IDLE, "Env": ["PATH=/bin"], "Labels": {"name": name}},
        "rootfs": {"type": "layers", "diff_ids": [_digest(_layer())]},
    }
    return json.dumps(config).encode()


@functools.cache
def _layer():
    busybox, buffer = system_tool("busybox", "busybox-static"), io.BytesIO()
    links = {f"bin/{name}": "busybox" for name in run([busybox, "--list"]).stdout.split() if name != "busybox"}
    links |= {"lib": "usr/lib", "lib64": "usr/lib64"}  # for pods that mount the host's /usr
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        _add(layer, "bin", type=tarfile.DIRTYPE)
        _add(layer, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(layer, "bin/busybox", busybox.read_bytes())
        for name, target in links.items():
            _add(layer, name, type=tarfile.SYMTYPE, linkname=target)
    return buffer.getvalue()


def _add(archive, name, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    for field, value in {"size": len(content), "mode": 0o755, **fields}.items():
        setattr(entry, field, value)
    archive.addfile(entry, io.BytesIO(content))
