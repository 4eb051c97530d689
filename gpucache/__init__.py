"""gpucache: get KV blocks back from a cache server instead of recomputing them.

The names below are public, as are those that `testing`, `vmm` and each of the `engines` export.
Everything else may change in any release. A package imports only from the rows below its own:

- `cli` has the commands, and `measuring` has the workloads that they share with the benchmarks.
- `engines` connects vLLM, SGLang and Transformers. `testing` starts servers for other programs'
  tests, `vmm` shares GPU memory between processes, and `controller` runs a fleet on Kubernetes.
- `client` is the interface that an engine calls, and `server` is the daemon.
- `routing` chooses a shard for each key and copes with its failures. `cold` keeps blocks on disk
  or in S3, and `security` decides who may do what.
- `membership` says which shards a fleet has, and which keys each of them owns.
- `transport` lets one client talk to one server. `store` holds a server's blocks and leases.
- `memory` accounts for host and GPU memory, and maps it. Below it, `cuda` calls the driver.
- `contract` defines a block's identity and its keys.
- `base`, and below it `errors` and `version`, serve all the others.
"""

from gpucache.client.block_cache import BlockCache
from gpucache.client.client import Client
from gpucache.client.connecting import connect
from gpucache.client.control_plane import ControlPlane
from gpucache.client.paged_kv import PagedKV
from gpucache.client.transfer import Transfer
from gpucache.contract import KEY_BYTES, ROUTE_BYTES, EngineBlockContract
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
from gpucache.routing.lookup import Source
from gpucache.transport.stats import ClientIoStats

__all__ = [
    "KEY_BYTES",
    "ROUTE_BYTES",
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
    "Source",
    "Transfer",
    "Unavailable",
    "connect",
]
