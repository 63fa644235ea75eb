"""The few system calls that the lab needs and Python 3.11 lacks."""

import ctypes
import os
import signal
from pathlib import Path

NEW_MOUNT, NEW_CGROUP, NEW_UTS, NEW_IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NEW_USER, NEW_PID, NEW_NET = 0x10000000, 0x20000000, 0x40000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE, SHARED = 1, 0x20, 0x1000, 0x4000, 0x40000, 0x100000

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def unshare(flags):
    _check(_libc.unshare(flags), "unshare")
    if flags & NEW_MOUNT:
        mount(None, "/", flags=RECURSIVE | PRIVATE)


def die_with_parent():
    _check(_libc.prctl(1, int(signal.SIGKILL), 0, 0, 0), "prctl")


def mount(source, target, kind=None, flags=0, options=None):
    source, path, kind, options = (text and os.fsencode(text) for text in (source, target, kind, options))
    _check(_libc.mount(source, path, kind, ctypes.c_ulong(flags), options), f"mount {target}")


def make_read_only(path):
    # In a user namespace a remount must repeat nosuid, nodev and noexec.
    locked = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    mount(None, path, flags=REMOUNT | BIND | READ_ONLY | locked)


def cover(folder, keep=(), mode="755"):
    """Mounts an empty tmpfs on a folder, but leaves in sight those of the folders in `keep` that lie below it."""
    kept = {path: os.open(path, os.O_PATH) for path in sorted(set(keep)) if Path(folder) in path.parents}
    mount("lab", folder, "tmpfs", options=f"mode={mode}")
    for path, handle in kept.items():
        if not path.exists():
            path.mkdir(parents=True)
            mount(f"/proc/self/fd/{handle}", path, flags=BIND | RECURSIVE)
        os.close(handle)
