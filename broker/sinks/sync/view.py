"""What the watches show of both clusters. It may lag, so every write checks it against the server."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

from broker.core.formats import OBJECT_NAME
from broker.kube.cluster import Cluster
from broker.kube.objects import Object
from broker.kube.watch import Watch, list_all
from broker.sinks.sync import secret
from broker.sinks.sync.secret import Place, SecretObject, place_of

T = TypeVar("T", bound=Object)
V = TypeVar("V")


class Mirror(Generic[T, V]):
    """A summary of each object of one kind that a selector matches. A summary of None counts as absent."""

    def __init__(
        self,
        cluster: Cluster,
        resource: str,
        selector: str,
        item_type: type[T],
        summarize: Callable[[T], V | None],
        on_change: Callable[[Place], None],
    ) -> None:
        self._cluster, self._resource, self._item_type = cluster, resource, item_type
        self._selectors, self._summarize, self._on_change = {"labelSelector": selector}, summarize, on_change
        self._items: dict[str, dict[str, V]] = defaultdict(dict)
        self.ready = asyncio.Event()
        path, metadata_only = f"/api/v1/{resource}", item_type is Object
        self.watch = Watch(cluster, path, item_type, self, self._selectors, metadata_only=metadata_only)

    def get(self, place: Place) -> V | None:
        return self._items.get(place.namespace, {}).get(place.name)

    def within(self, namespace: str) -> list[Place]:
        return [Place(namespace, name) for name in self._items.get(namespace, ())]

    def put(self, place: Place, value: V | None) -> None:
        if value is not None:
            self._items[place.namespace][place.name] = value
        elif names := self._items.get(place.namespace):
            names.pop(place.name, None)
            if not names:
                del self._items[place.namespace]

    async def exists_now(self, place: Place) -> bool:
        """Asks the server. A list of one name applies the selector too, and needs no further right."""
        path = f"/api/v1/namespaces/{place.namespace}" if place.namespace else "/api/v1"
        selectors = self._selectors | {"fieldSelector": f"metadata.name={place.name}"}
        items, _ = await list_all(self._cluster, f"{path}/{self._resource}", self._item_type, selectors)
        return any(self._summarize(item) is not None for item in items)

    def listed(self, items: list[T]) -> None:
        gone = {place for namespace in self._items for place in self.within(namespace)} - set(map(place_of, items))
        for place in gone:
            self._note(place, None)
        for item in items:
            self.changed(item)
        self.ready.set()

    def changed(self, item: T) -> None:
        place = place_of(item)
        # These names go into the other cluster's URLs.
        if all(OBJECT_NAME.parse(name) == name for name in (place.name, place.namespace or "none")):
            self._note(place, self._summarize(item))

    def deleted(self, item: T) -> None:
        self._note(place_of(item), None)

    def _note(self, place: Place, value: V | None) -> None:
        if value != self.get(place):
            self.put(place, value)
            self._on_change(place)


def _uid_if_live(item: Object) -> str | None:
    return None if item.metadata.deletion_timestamp else item.metadata.uid


class View:
    def __init__(
        self,
        provider: Cluster,
        selector: str,
        receiver: Cluster,
        namespace_selector: str,
        on_change: Callable[[Place], None],
    ) -> None:
        def on_namespace(namespace: Place) -> None:
            for place in self.accounts.within(namespace.name):
                on_change(place)

        self.accounts = Mirror(provider, "serviceaccounts", selector, Object, _uid_if_live, on_change)
        self.namespaces = Mirror(receiver, "namespaces", namespace_selector, Object, _uid_if_live, on_namespace)
        self.secrets = Mirror(receiver, "secrets", secret.OWNER, SecretObject, secret.read, on_change)
        self.mirrors = (self.accounts, self.namespaces, self.secrets)

    def wanted_account(self, place: Place) -> str | None:
        """The UID of the account whose token belongs here, if any does."""
        return self.accounts.get(place) if self.namespaces.get(Place("", place.namespace)) else None

    async def is_wanted_now(self, place: Place) -> bool:
        return await self.namespaces.exists_now(Place("", place.namespace)) and await self.accounts.exists_now(place)
