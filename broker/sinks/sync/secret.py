"""A synced Secret as it is stored. Its marks are all the state that daemons running the same sync share."""

import base64
import hashlib
from datetime import datetime
from typing import NamedTuple

import msgspec

from broker.core.clock import rfc3339
from broker.core.credential import Credential
from broker.kube.objects import Fields, Object

OWNER = "nodecred/sync"
ACCOUNT = "nodecred/account"
ACCOUNT_UID = "nodecred/account-uid"
ISSUED_AT = "nodecred/issued-at"
EXPIRES_AT = "nodecred/expires-at"
CHECKSUM = "nodecred/checksum"
FORMAT = "v1"
_FAR_FUTURE = 2**33


class Place(NamedTuple):
    """Of an account in one cluster, and of its Secret in the other."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def place_of(item: Object) -> Place:
    return Place(item.metadata.namespace, item.metadata.name)


class _Data(Fields):
    token: str = ""

    def __repr__(self) -> str:
        return "<secret>"


class SecretObject(Object):
    type: str = "Opaque"
    immutable: bool = False
    data: _Data = msgspec.field(default_factory=_Data)


class Stored(msgspec.Struct, frozen=True, gc=False):
    """What is remembered of a Secret. The token is not."""

    uid: str
    version: str
    # The sync that marked it, or "".
    owner: str
    type: str
    immutable: bool
    account_uid: str = ""
    # Both are 0 unless the token and its marks are as a sync wrote them.
    issued_at: float = 0.0
    expires_at: float = 0.0


def read(secret: SecretObject) -> Stored:
    metadata, marks, place = secret.metadata, secret.metadata.annotations, str(place_of(secret))
    # A copy under another name has our marks, but it is not ours.
    owner = metadata.labels.get(OWNER, "") if marks.get(ACCOUNT, place) == place else ""
    times = _times(secret.data.token, marks) or (0.0, 0.0)
    account_uid = marks.get(ACCOUNT_UID, "") if marks.get(ACCOUNT) == place else ""
    return Stored(metadata.uid, metadata.resource_version, owner, secret.type, secret.immutable, account_uid, *times)


def manifest(place: Place, owner: str, account_uid: str, credential: Credential, version: str = "") -> object:
    """To create, or with a version to patch that version and no other."""
    token = base64.b64encode(credential.token.reveal().encode()).decode()
    marks = {
        ACCOUNT: str(place),
        ACCOUNT_UID: account_uid,
        ISSUED_AT: rfc3339(credential.issued_at),
        EXPIRES_AT: rfc3339(credential.expires_at),
    }
    metadata = {
        "name": place.name,
        "resourceVersion": version,
        "labels": {OWNER: owner, "app.kubernetes.io/managed-by": "nodecred"},
        "annotations": marks | {CHECKSUM: _checksum(token, marks)},
    }
    return {"metadata": metadata, "type": "Opaque", "data": {"token": token}}


def _times(token: str, marks: dict[str, str]) -> tuple[float, float] | None:
    try:
        issued_at, expires_at = (datetime.fromisoformat(marks[key]).timestamp() for key in (ISSUED_AT, EXPIRES_AT))
    except (KeyError, ValueError, OverflowError):
        return None
    intact = marks.get(CHECKSUM) == _checksum(token, marks) and 0 < issued_at < expires_at < _FAR_FUTURE
    return (issued_at, expires_at) if intact else None


def _checksum(token: str, marks: dict[str, str]) -> str:
    """Shows an edit. It is no signature: whoever may write the Secret can break its own store anyway."""
    facts = [token, *(marks.get(key) for key in (ACCOUNT, ACCOUNT_UID, ISSUED_AT, EXPIRES_AT))]
    return f"{FORMAT}:{hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]}"
