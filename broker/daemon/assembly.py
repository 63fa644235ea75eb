"""The clusters, sources and sinks of one config. Building them starts nothing, so a reload can still back out."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from broker.callers.pods import Pods
from broker.config.node import NodeConfig
from broker.config.references import fingerprints
from broker.core.clock import Clock
from broker.core.minter import MINT_TIMEOUT
from broker.core.service import Service
from broker.core.source import Offer, Source
from broker.daemon.sockets import Sockets
from broker.kube.cluster import Cluster
from broker.sinks.base import Sink, SinkContext
from broker.sources.base import Context
from broker.sources.signer import Signer

T = TypeVar("T")


@dataclass(frozen=True)
class Lasting:
    """What outlives a reload."""

    clock: Clock
    service: Service
    pods: Pods
    signer: Signer
    sockets: Sockets


class Assembly:
    def __init__(self, config: NodeConfig, jwt_issuer: str, lasting: Lasting, previous: "Assembly | None") -> None:
        self.config, self.jwt_issuer = config, jwt_issuer
        self._fingerprints = fingerprints(config, jwt_issuer)
        self._reusable = previous._parts if previous else {}
        self._parts: dict[str, Any] = {}
        node, clock, service = config.node, lasting.clock, lasting.service

        self.clusters: dict[str, Cluster] = {}
        for name, cluster in config.clusters.items():
            self.clusters[name] = self._part(f"clusters.{name}", Cluster, name, cluster, service.chained)

        self.offers: dict[str, Offer] = {}
        for name, each in config.credentials.items():
            key = f"credentials.{name}"
            context = Context(
                name, node.name, node.state_dir, clock, self.clusters, lasting.pods, lasting.signer, service.chained
            )
            self.offers[name] = Offer(
                name, each.kind, each.allow, self._part(key, each.build, context), self._fingerprints[key]
            )

        sink_context = SinkContext(node.name, clock, service, self.clusters)
        self.sinks: list[Sink] = [
            *(self._part(f"files[{index}]", each.build, sink_context) for index, each in enumerate(config.files)),
            *(
                self._part(f"secret_syncs[{index}]", each.build, sink_context)
                for index, each in enumerate(config.secret_syncs)
            ),
        ]
        self._reusable = {}

    async def close(self, keeping: "Assembly | None" = None) -> None:
        parts = [part for key, part in self._parts.items() if not keeping or keeping._parts.get(key) is not part]
        if keeping and parts:
            # Mints that began under the old config are still using them.
            await asyncio.sleep(MINT_TIMEOUT)
        for part in parts:
            if isinstance(part, Source | Cluster):
                await part.close()

    def _part(self, key: str, build: Callable[..., T], *arguments: object) -> T:
        """What has not changed is carried over, with its connections and state."""
        fingerprint = self._fingerprints[key]
        part: T = self._reusable.get(fingerprint) or build(*arguments)
        self._parts[fingerprint] = part
        return part
