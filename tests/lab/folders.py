"""Scratch folders."""

import contextlib
import shutil
import tempfile
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(keep=lambda: False):
    """A folder with a path short enough for Unix sockets, which other users can enter."""
    path = Path(tempfile.mkdtemp(prefix="nc-", dir="/tmp"))
    path.chmod(0o755)
    try:
        yield path
    finally:
        if not keep():
            shutil.rmtree(path, ignore_errors=True)
