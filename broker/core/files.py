"""Reading the operator's files."""

import os
from pathlib import Path

from broker.core.credential import Secret
from broker.core.errors import SetupError

MAX_FILE_BYTES = 32 * 2**20


class Unreadable(SetupError):
    """The file would not open. The fault may be ours, such as no descriptors left."""


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size or MAX_FILE_BYTES, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), path)


def as_text(content: bytes, origin: object) -> str:
    """With no byte order mark, and with plain line ends."""
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise SetupError(f"{origin} is not UTF-8 text; save it as UTF-8") from None


def read_secret(path: Path) -> Secret:
    """A token or client secret, with no white space around it."""
    text = read_text(path).strip()
    if not text or not text.isprintable():
        raise SetupError(f"{path} must hold the secret alone, on one line")
    return Secret(text)
