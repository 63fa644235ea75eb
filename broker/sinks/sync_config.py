"""`[[secret_syncs]]`."""

from broker.core.formats import Name
from broker.core.settings import Section
from broker.sinks.base import Sink, SinkContext


class SecretSyncConfig(Section):
    from_cluster: Name
    to_cluster: Name

    def clusters_used(self) -> dict[str, str]:
        return {"from_cluster": self.from_cluster, "to_cluster": self.to_cluster}

    def build(self, context: SinkContext) -> Sink:
        raise NotImplementedError
