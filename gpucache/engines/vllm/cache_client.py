"""Connects with the user's options. The scheduler's thread and each worker's thread run it."""

import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from gpucache import ConfigError, EngineBlockContract, Error, InvalidArgument, connect
from gpucache.contract import pack_keys
from gpucache.engines.vllm.groups import StoredFlags
from gpucache.errors import Cause, Fault

_CONTRACT_OPTIONS = ("revision", "namespace")


class CacheClient:
    """A `gpucache.Client`, and the two calls that the connector needs beyond its public ones.

    `ConnectorScheduler` and `ConnectorWorker` each own one and call it on their own thread. A wrong
    option raises in the constructor. A server that is down does not: its blocks count as missing.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` is `kv_connector_extra_config`. All but the contract's go to `connect`."""
        known = [*_CONTRACT_OPTIONS, *inspect.signature(connect).parameters]
        if unknown := [name for name in options if name not in known]:
            raise ConfigError(
                f"kv_connector_extra_config has no option {unknown[0]!r:.60}; "
                f"it takes {', '.join(known)}"
            )
        self.client = connect(**{k: v for k, v in options.items() if k not in _CONTRACT_OPTIONS})

    def contains_async(
        self, contracts: Sequence[EngineBlockContract], keys: Sequence[bytes]
    ) -> Future[StoredFlags]:
        """Asks about each key, since a window can hit without its prefix. It never waits."""
        return self.client._resources.shards().locate_async(
            contracts, pack_keys(keys), lambda found: found != 0
        )

    def count_fault(self, error: Error) -> None:
        """Counts an error in the client's statistics, because a running engine must not see it."""
        cause = Cause.INVALID if isinstance(error, InvalidArgument) else Cause.DENIED
        self.client._resources.shards().recorder.fault(Fault(cause, str(error)))
