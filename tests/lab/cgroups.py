"""Folders of the lab's own in the cgroup v2 tree."""

import contextlib
import os
import secrets
import time
from pathlib import Path

VARIABLE = "NODECRED_LAB_CGROUP"


def mounts(kind):
    lines = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return [Path(fields[1]) for fields in lines if fields[2] == kind]


def create(name):
    """A new cgroup below the lab's, or, when there is no lab yet, below this process's."""
    parent = os.environ.get(VARIABLE)
    if not parent:
        trees = mounts("cgroup2")
        if not trees:
            raise FileNotFoundError("no cgroup v2 tree is mounted")
        parent = f"{trees[0]}{Path('/proc/self/cgroup').read_text().rpartition('0::')[2].strip()}"
    folder = Path(parent, f"{name}-{secrets.token_hex(4)}")
    folder.mkdir()
    return folder


def join(folder, pid=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "cgroup.procs").write_text(str(pid))


def remove(folder):
    """Kills whatever runs in a cgroup that `create` made, and removes it with all below it."""
    deadline = time.monotonic() + 10
    while folder.exists() and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            (folder / "cgroup.kill").write_text("1")
        for path, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):  # busy until its processes are gone
                os.rmdir(path)
        time.sleep(0.01)
