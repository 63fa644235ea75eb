"""`[[files]]`."""

from pathlib import Path

from broker.core.formats import Name
from broker.core.settings import Section
from broker.sinks.base import Sink, SinkContext


class FileSinkConfig(Section):
    credential: Name
    path: Path

    def credentials_used(self) -> dict[str, str]:
        return {"credential": self.credential}

    def build(self, context: SinkContext) -> Sink:
        raise NotImplementedError
