"""Reloading a config, for the daemon and the issuer: it takes effect whole, or not at all."""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from prometheus_client import Gauge

from broker.core import log
from broker.core.errors import explained
from broker.daemon.systemd import Notifier

T = TypeVar("T")


@dataclass
class Reloads(Generic[T]):
    file: Path | None
    # Does everything that can fail, and nothing that shows.
    prepare: Callable[[Path], T]
    apply: Callable[[T], None]
    succeeded: Gauge
    notifier: Notifier
    stopping: asyncio.Event
    # Why the last one was turned down, or "".
    problem: str = ""

    def listen(self) -> None:
        """The command holds SIGHUP back while the process starts. One that came meanwhile arrives now."""
        self.succeeded.set(1)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.reload)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    def reload(self) -> None:
        if self.file is None or self.stopping.is_set():
            return
        self.notifier.reloading()
        try:
            prepared = self.prepare(self.file)
        except Exception as error:
            self.problem = explained(error).message
            log.error("the new config was turned down, and nothing changed", problem=self.problem)
        else:
            self.apply(prepared)
            self.problem = ""
            log.info("reloaded the config", file=self.file)
        self.succeeded.set(not self.problem)
        self.notifier.ready(f"serving the previous config: {self.problem}" if self.problem else "serving")
