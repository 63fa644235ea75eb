"""Reading the operator's files, and writing our own."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from broker.core import log
from broker.core.credential import Secret
from broker.core.errors import BrokerError, SetupError

MAX_FILE_BYTES = 32 * 2**20

T = TypeVar("T")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size or MAX_FILE_BYTES, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content


def read_text(path: Path) -> str:
    """With no byte order mark, and with plain line ends."""
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_secret(path: Path) -> Secret:
    """A token or client secret, with no white space around it."""
    text = read_text(path).strip()
    if not text or not text.isprintable():
        raise SetupError(f"{path} must hold the secret alone, on one line")
    return Secret(text)


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes however a file is replaced: in place, by rename or by a swap of symlinks."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class Watched(Generic[T]):
    """A value loaded from files, and again when they change. A broken edit keeps the last good value.

    `load` raises `SetupError` for a file that it cannot use.
    """

    def __init__(self, load: Callable[[], T], *paths: Path) -> None:
        self._load, self._paths = load, paths
        self._loaded: tuple[T] | None = None
        self._stamps: list[tuple[int, int, int] | None] = []
        self._problem = ""

    def get(self) -> T:
        stamps = [stamp(path) for path in self._paths]
        if self._loaded and stamps == self._stamps:
            return self._loaded[0]
        # File times are coarse: a second write within the same tick would leave the stamp as it is.
        settled = all(abs(time.time_ns() - each[2]) > 20_000_000 for each in stamps if each)
        try:
            self._loaded = (self._load(),)
            _IN_USE.add(self)
            self._report("")
        except BrokerError as error:
            if not self._loaded:
                raise
            self._report(error.message)
            # The fault may be ours, such as no descriptors left, so a file that will not open is tried again.
            settled = settled and not error.message.startswith("cannot read")
        self._stamps = stamps if settled else []
        return self._loaded[0]

    def _report(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.error("keeping the last good version of a file", file=self._paths[0], problem=problem)
        self._problem = problem

    def broken(self) -> dict[str, bool]:
        self.get()
        return {str(path): bool(self._problem) for path in self._paths[:1]}


class _BrokenFiles(Collector):
    """Looks at each scrape, so that a broken edit shows before the file is next needed."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauge = GaugeMetricFamily("nodecred_file_broken", "1 while a changed file is unusable.", labels=["file"])
        # Sorted, so that a file with two readers is broken if it is for either.
        for file, broken in dict(
            sorted(each for watched in list(_IN_USE) for each in watched.broken().items())
        ).items():
            gauge.add_metric([file], broken)
        yield gauge


_IN_USE: "WeakSet[Watched[Any]]" = WeakSet()
REGISTRY.register(_BrokenFiles())


def write_atomically(
    path: Path,
    content: bytes,
    *,
    mode: int = 0o600,
    owner: tuple[int, int] | None = None,
    folder_fd: int | None = None,
    durable: bool = True,
) -> None:
    """Readers see the old file or the new, with its owner and mode, and a symlink at `path` is not followed."""
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(8)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder_fd)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            if owner:
                os.fchown(descriptor, *owner)
            if durable:
                os.fsync(descriptor)
        os.replace(draft, path, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder_fd)
        raise


def make_private_folder(path: Path) -> None:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_uid != os.geteuid():
            raise SetupError(f"{path} belongs to another user; it must be the daemon's own")
        # A folder that is in use may be one that was named by mistake.
        if not any(path.iterdir()):
            path.chmod(0o700)
    except OSError as error:
        raise SetupError(f"cannot make {path}: {error.strerror}; choose a folder that this user may write") from None
