"""The stock approver never looks at the name, so it must not be willing to approve our tokens' CSRs."""

from collections.abc import Sequence

from broker.core.errors import SetupError
from broker.kube.cluster import Cluster
from broker.kube.objects import Fields

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_ANY_NAME = {
    "group": "certificates.k8s.io",
    "resource": "certificatesigningrequests",
    "subresource": "nodeclient",
    "verb": "create",
}


class UnsafeRbac(SetupError):
    result = "unsafe_rbac"


class _Verdict(Fields):
    allowed: bool
    reason: str = ""


class _Review(Fields):
    status: _Verdict


async def refuse_if_stock_approver_would_approve(cluster: Cluster, token_id: str, groups: Sequence[str]) -> None:
    """Asks the very question that the stock approver will ask. RBAC's answer names the binding."""
    spec = {
        "user": f"system:bootstrap:{token_id}",
        "groups": ["system:authenticated", "system:bootstrappers", *groups],
        "resourceAttributes": _ANY_NAME,
    }
    verdict = (await cluster.call("POST", _REVIEWS, _Review, {"spec": spec})).status
    if verdict.allowed:
        raise UnsafeRbac(
            f"the issuer mints nothing, since the stock approver would give its tokens any node's name "
            f"({verdict.reason or 'the authorizer gave no reason'}); remove that binding, or bind it to the "
            "static token's own group"
        )
