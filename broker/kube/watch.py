"""List, then watch, for ever."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Mapping
from typing import Generic, Literal, Protocol, TypeVar

import aiohttp
import msgspec
from aiohttp.http_exceptions import LineTooLong

from broker.core import log
from broker.core.errors import GARBAGE, BrokerError, UpstreamError
from broker.core.timing import backoff
from broker.kube.cluster import JSON, ApiError, Cluster
from broker.kube.objects import Fields, Object

PAGE_SIZE = 250
MAX_PAGES = 2000
MAX_EVENT_BYTES = 8 * 2**20
# A healthy watch may say nothing at all, not even a bookmark. Only one that outlasts its time shows a dead connection.
WATCH_SECONDS, WATCH_OVERRUN = (60, 80), 10
MAX_BACKOFF = 5.0
NOT_LISTED = "not listed yet"
_METADATA_ONLY = f"{JSON};g=meta.k8s.io;v=v1;as=PartialObjectMetadata"

T = TypeVar("T", bound=Object)


class Observer(Protocol[T]):
    def listed(self, items: list[T]) -> None:
        """Everything that exists. It is called only after a whole, successful list."""

    def changed(self, item: T) -> None: ...

    def deleted(self, item: T) -> None: ...


class _PageMetadata(Fields):
    resource_version: str
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Fields):
    metadata: _PageMetadata
    # Required, so that a reply of another shape never reads as "nothing exists".
    items: list[msgspec.Raw] | None


class _Event(Fields):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


async def list_all(
    cluster: Cluster, path: str, item_type: type[T], selectors: Mapping[str, str], *, metadata_only: bool = False
) -> tuple[list[T], str]:
    """The items, and the version to watch from."""
    items: list[T] = []
    params = {**selectors, "limit": str(PAGE_SIZE)}
    accept = f"{_METADATA_ONLY}List" if metadata_only else JSON
    for _ in range(MAX_PAGES):
        page = await cluster.call("GET", path, _Page, params=params, accept=accept)
        try:
            items += [msgspec.json.decode(item, type=item_type) for item in page.items or ()]
        except GARBAGE:
            raise UpstreamError(f"cluster {cluster.name}: {path} listed something of another shape") from None
        if not page.metadata.next_page:
            return items, page.metadata.resource_version
        params["continue"] = page.metadata.next_page
    raise UpstreamError(f"cluster {cluster.name}: the list of {path} is over the limit of {MAX_PAGES} pages")


class Watch(Generic[T]):
    def __init__(
        self,
        cluster: Cluster,
        path: str,
        item_type: type[T],
        observer: Observer[T],
        selectors: Mapping[str, str],
        *,
        metadata_only: bool = False,
    ) -> None:
        self._cluster, self._path, self._item_type = cluster, path, item_type
        self._observer, self._selectors, self._metadata_only = observer, selectors, metadata_only
        self._version = ""
        # Why the observer's view may be behind, or "" while it is live.
        self.problem = NOT_LISTED

    async def run(self) -> None:
        failures = 0
        while True:
            started, retry_after = time.monotonic(), None
            try:
                if not self._version:
                    items, self._version = await list_all(
                        self._cluster, self._path, self._item_type, self._selectors, metadata_only=self._metadata_only
                    )
                    self._observer.listed(items)
                await self._follow()
            except BrokerError as error:
                if isinstance(error, ApiError) and error.status in (410, 504):
                    self._version = ""
                if error.message != self.problem:
                    log.warning("cannot watch", path=self._path, problem=error.message)
                self.problem, retry_after = error.message, error.retry_after
            # A watch that ends at once counts as a failure, however politely it ends.
            failures = failures + 1 if time.monotonic() - started < 10 else 0
            await asyncio.sleep(backoff(failures, random.random(), cap=MAX_BACKOFF, retry_after=retry_after))

    async def _follow(self) -> None:
        seconds = random.randint(*WATCH_SECONDS)
        params = {
            **self._selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        timeout = aiohttp.ClientTimeout(total=seconds + WATCH_OVERRUN, sock_connect=5)
        accept = _METADATA_ONLY if self._metadata_only else JSON
        async with self._cluster.open("GET", self._path, params=params, timeout=timeout, accept=accept) as reply:
            self.problem = ""
            try:
                async for line in _lines(reply):
                    event = msgspec.json.decode(line, type=_Event)
                    if event.type == "ERROR":
                        # Our version is too old or too new, and only a list shows what was deleted meanwhile.
                        self._version = ""
                        return
                    self._deliver(event)
            except (*GARBAGE, UpstreamError):
                # From the same version, the same event would come again for ever.
                self._version = ""
                raise

    def _deliver(self, event: _Event) -> None:
        if event.type == "BOOKMARK":
            self._version = msgspec.json.decode(event.object, type=Object).metadata.resource_version
            return
        item = msgspec.json.decode(event.object, type=self._item_type)
        (self._observer.deleted if event.type == "DELETED" else self._observer.changed)(item)
        self._version = item.metadata.resource_version


async def _lines(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """A last line that is cut short is left out."""
    try:
        while (line := await reply.content.readline(max_line_length=MAX_EVENT_BYTES)).endswith(b"\n"):
            yield line
    except LineTooLong:
        raise UpstreamError(f"a watch event is over the limit of {MAX_EVENT_BYTES >> 20} MiB") from None
