"""What all API objects share. Each user declares just the fields that it reads, and the rest is never decoded."""

from datetime import datetime

import msgspec


class Fields(msgspec.Struct, rename="camel", omit_defaults=True):
    """A part of an API object."""


class Metadata(Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: datetime | None = None


class Object(Fields, kw_only=True):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
