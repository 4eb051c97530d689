"""gpucache: get KV blocks back from a cache server instead of recomputing them."""

from gpucache.client.block_cache import BlockCache
from gpucache.client.client import Client
from gpucache.client.connecting import connect
from gpucache.client.control_plane import ControlPlane
from gpucache.client.paged_kv import PagedKV
from gpucache.client.transfer import Transfer
from gpucache.contract import EngineBlockContract
from gpucache.errors import (
    AuthenticationError,
    ConfigError,
    Error,
    InvalidArgument,
    PermissionDenied,
    Unavailable,
)
from gpucache.membership.change import MembershipChange
from gpucache.membership.snapshot import Member, Snapshot
from gpucache.transport.stats import ClientIoStats

__all__ = [
    "AuthenticationError",
    "BlockCache",
    "Client",
    "ClientIoStats",
    "ConfigError",
    "ControlPlane",
    "EngineBlockContract",
    "Error",
    "InvalidArgument",
    "Member",
    "MembershipChange",
    "PagedKV",
    "PermissionDenied",
    "Snapshot",
    "Transfer",
    "Unavailable",
    "connect",
]
