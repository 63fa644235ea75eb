"""Runs a nodecred command with Linux's own interfaces taken away, and macOS's peer credentials in their place.

python as_macos.py SCRIPT ARGUMENTS...
"""

import os
import runpy
import select
import socket
import struct
import sys
import sysconfig

# These choose their own way by the platform, and the builds here are Linux's.
import aiohttp.web  # noqa: F401
import grpc.aio  # noqa: F401
import prometheus_client  # noqa: F401
import uvloop  # noqa: F401

LINUX_ONLY = {
    os: ["O_PATH", "O_TMPFILE", "pidfd_open", "memfd_create", "eventfd", "sched_getaffinity", "getrandom", "pipe2"],
    select: ["epoll"],
    socket: ["SO_PEERCRED", "SO_PASSCRED", "SO_PEERSEC", "SO_BINDTODEVICE", "AF_NETLINK", "AF_PACKET", "TCP_KEEPIDLE"],
}
_peer_credentials, _getsockopt = socket.SO_PEERCRED, socket.socket.getsockopt


def getsockopt(self, level, option, *size):
    if self.family != socket.AF_UNIX:
        return _getsockopt(self, level, option, *size)
    assert level == 0, "a Linux option on a Unix socket"
    pid, uid, gid = struct.unpack("iII", _getsockopt(self, socket.SOL_SOCKET, _peer_credentials, 12))
    return {1: struct.pack("=IIh2x16I", 0, uid, 1, gid, *[0] * 15), 2: pid}[option]


def hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


if __name__ == "__main__":
    for module, names in LINUX_ONLY.items():
        for name in names:
            vars(module).pop(name, None)
    os.process_cpu_count = os.cpu_count  # as Python 3.13 has it where there is no sched_getaffinity
    sysconfig.get_config_vars()  # it finds this build's by the platform
    socket.socket.getsockopt, sys.platform = getsockopt, "darwin"
    sys.addaudithook(hide_proc)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
