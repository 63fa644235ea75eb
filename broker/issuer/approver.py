"""Approves or denies each CSR made with one of our tokens, and leaves all others alone."""

import asyncio
import random
from urllib.parse import quote

from prometheus_client import Counter

from broker.attest.base import Rejected
from broker.core import log
from broker.core.errors import BrokerError
from broker.core.timing import backoff
from broker.issuer.csr import SIGNER, Csr, approved_name
from broker.kube.cluster import ApiError, Cluster
from broker.kube.objects import Object
from broker.kube.watch import Watch

CSRS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
MAX_DECISIONS_AT_ONCE = 16

DECISIONS = Counter("nodecred_issuer_csrs", "CSRs decided.", ["result", "reason"])


class Approver:
    """Replicas need no leader: they reach the same verdict, and the API server takes only the first."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pending: dict[str, Csr] = {}
        self._queue: asyncio.Queue[tuple[str, int]] = asyncio.Queue()
        self.watch = Watch(cluster, CSRS, Csr, self, {})
        DECISIONS.labels("approved", "attested")

    async def run(self) -> None:
        await asyncio.gather(self.watch.run(), *(self._work() for _ in range(MAX_DECISIONS_AT_ONCE)))

    def listed(self, items: list[Csr]) -> None:
        self._pending.clear()
        for csr in items:
            self.changed(csr)

    def changed(self, item: Csr) -> None:
        if item.is_ours_to_decide():
            self._pending[item.metadata.uid] = item
            self._queue.put_nowait((item.metadata.uid, 0))
        else:
            self.deleted(item)

    def deleted(self, item: Csr) -> None:
        self._pending.pop(item.metadata.uid, None)

    async def _work(self) -> None:
        while True:
            uid, failures = await self._queue.get()
            if not (csr := self._pending.get(uid)):
                continue
            try:
                await self._decide(csr)
            except BrokerError as error:
                # After a 404 or a 409, the watch brings what has happened to it.
                if not (isinstance(error, ApiError) and error.status in (404, 409)):
                    log.warning("cannot decide a CSR", csr=csr.metadata.name, problem=error.message)
                    wait = backoff(failures + 1, random.random(), retry_after=error.retry_after)
                    asyncio.get_running_loop().call_later(wait, self._queue.put_nowait, (uid, failures + 1))

    async def _decide(self, csr: Csr) -> None:
        try:
            verdict, reason, message = "Approved", "attested", f"nodecred attested {approved_name(csr.spec)}"
        except Rejected as rejection:
            verdict, reason, message = "Denied", rejection.reason, rejection.message
        condition = {"type": verdict, "status": "True", "reason": f"Nodecred{verdict}", "message": message}
        # The version makes sure that the verdict lands on the very request that was judged.
        patch = {"metadata": {"resourceVersion": csr.metadata.resource_version}, "status": {"conditions": [condition]}}
        result = verdict.lower()
        try:
            await self._cluster.call("PATCH", f"{CSRS}/{quote(csr.metadata.name, safe='')}/approval", Object, patch)
        except ApiError as error:
            # To deny for a signer takes the right to approve for it, which for some would make the issuer any user.
            if error.status != 403 or csr.spec.signer_name == SIGNER:
                raise
            result = "left_pending"
        DECISIONS.labels(result, reason).inc()
        log.audit("csr", result=result, reason=reason, detail=message, csr=csr.metadata.name, user=csr.spec.username)
