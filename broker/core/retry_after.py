"""The HTTP header."""

import time
from email.utils import parsedate_to_datetime


def seconds(header: str | None) -> float | None:
    """How long a `Retry-After` header asks us to wait, or None if it is missing or garbage."""
    if not header:
        return None
    try:
        return max(0.0, int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
