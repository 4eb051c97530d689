"""The ACL's entries and the tenants' limits, as the config gives them. They are immutable."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from gpucache.base.attributes import MAX_TTL_S
from gpucache.base.sizes import Size

Name = Annotated[str, Meta(min_length=1, max_length=1024)]

MEMBER_PREFIX = "gpucache://member/"  # This and a shard's name are that member's identity.
NO_TENANT = ""  # A member connects as no tenant, and names one in each request.


class Permission(StrEnum):
    """A kind of request that an ACL entry can allow."""

    READ = "read"
    WRITE = "write"
    INVALIDATE = "invalidate"
    MAP = "map"
    OPERATE = "operate"


@dataclass(frozen=True, slots=True)
class AclEntry:
    """One identity's tenant, permissions and namespaces. The namespace `*` stands for all."""

    identity: Name
    tenant: Name
    permissions: frozenset[Permission]
    namespaces: frozenset[Name] = frozenset("*")


@dataclass(frozen=True, slots=True)
class TenantLimits:
    """One tenant's rates and quotas. None means that the tenant has no limit of its own."""

    items_per_second: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    bytes_per_second: Size | None = None
    connections: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None
    memory: Size | None = None
    guaranteed_memory: Size = Size(0)
    leased_memory: Size | None = None
    quarantined_memory: Size | None = None
    kept_memory: Size | None = None
    ttl_seconds: Annotated[float, Meta(ge=0.001, le=MAX_TTL_S)] | None = None
