"""Time as an argument, so that a day of renewals tests in milliseconds."""

import time
from datetime import UTC, datetime


class Clock:
    def now(self) -> float:
        """Wall time, which expiry is judged by. It can jump."""
        return time.time()

    def monotonic(self) -> float:
        """For waits and rates."""
        return time.monotonic()


def rfc3339(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
