"""This node's pods, watched with the kubelet's own identity."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from broker.callers.accounts import Accounts
from broker.callers.pod_objects import PodObject
from broker.core.caller import Pod
from broker.core.errors import NotYet
from broker.core.store import Store
from broker.kube.cluster import Cluster
from broker.kube.watch import Watch

# How long a request waits for the watch to catch up with a new pod.
PATIENCE = 2.0


class Pods:
    """A pod is known until the API server says that it is gone, through outages and restarts too."""

    def __init__(
        self,
        node_name: str,
        store: Store[Pod],
        on_gone: Callable[[str], None],
        on_relabel: Callable[[str], None],
    ) -> None:
        """Both callbacks get a pod's UID."""
        self._node_name, self._store = node_name, store
        self._on_gone, self._on_relabel = on_gone, on_relabel
        self._watch: Watch[PodObject] | None = None
        self._news = asyncio.Event()
        self.by_uid: dict[str, Pod] = {}
        self.by_name: dict[tuple[str, str], Pod] = {}
        self.by_container: dict[str, Pod] = {}
        self.accounts = Accounts(self.by_uid, self._annotate)
        for pod in store.load():
            self._index(pod)

    @property
    def watched(self) -> bool:
        return self._watch is not None

    @property
    def problem(self) -> str:
        """Why this view may be behind, or "" while it is live."""
        return self._watch.problem if self._watch else "this daemon watches no pods"

    async def run(self, cluster: Cluster) -> None:
        selectors = {"fieldSelector": f"spec.nodeName={self._node_name}"}
        self.accounts.cluster = cluster
        self._watch = watch = Watch(cluster, "/api/v1/pods", PodObject, self, selectors)
        try:
            await watch.run()
        finally:
            if self._watch is watch:
                self._watch = None

    async def wait_for(self, find: Callable[[], Pod | None], what: str) -> Pod:
        if pod := find():
            return pod
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while not (pod := find()):
                    await self._news.wait()
                return pod
        raise NotYet(f"{what} is not known on node {self._node_name} yet; ask again", cause=self.problem)

    def listed(self, items: list[PodObject]) -> None:
        for uid in self.by_uid.keys() - {item.metadata.uid for item in items}:
            self._remove(uid)
        for item in items:
            self.changed(item)

    def changed(self, item: PodObject) -> None:
        pod, before = item.to_pod(), self.by_uid.get(item.metadata.uid)
        if before:
            pod = replace(pod, account_annotations=before.account_annotations)
        if pod == before:
            return
        self._keep(pod)
        self._news.set()
        self._news = asyncio.Event()
        if before and before.labels != pod.labels:
            self._on_relabel(pod.uid)

    def deleted(self, item: PodObject) -> None:
        self._remove(item.metadata.uid)

    def _annotate(self, uid: str, annotations: Mapping[str, str]) -> None:
        if (pod := self.by_uid.get(uid)) and pod.account_annotations != annotations:
            self._keep(replace(pod, account_annotations=annotations))

    def _keep(self, pod: Pod) -> None:
        self._unindex(pod.uid)
        self._index(pod)
        self._store.put(pod.uid, pod)

    def _index(self, pod: Pod) -> None:
        self.by_uid[pod.uid] = self.by_name[pod.namespace, pod.name] = pod
        self.by_container.update(dict.fromkeys(pod.containers, pod))

    def _unindex(self, uid: str) -> None:
        if pod := self.by_uid.pop(uid, None):
            if self.by_name.get((pod.namespace, pod.name)) is pod:
                del self.by_name[pod.namespace, pod.name]
            for container_id in pod.containers:
                self.by_container.pop(container_id, None)

    def _remove(self, uid: str) -> None:
        self._unindex(uid)
        self._store.remove(uid)
        self._on_gone(uid)
        self.accounts.forget(uid)
