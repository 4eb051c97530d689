"""The user's options, and one half of the connector's client. That half's thread."""

import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from gpucache.client.connecting import connect
from gpucache.contract import EngineBlockContract, pack_keys
from gpucache.errors import Cause, ConfigError, Error, Fault, InvalidArgument
from gpucache.routing.owners import Flags

_CONTRACT_OPTIONS = ("revision", "namespace")


class CacheClient:
    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` is `kv_connector_extra_config`. What is not the contract's is `connect`'s."""
        known = [*_CONTRACT_OPTIONS, *inspect.signature(connect).parameters]
        if unknown := [name for name in options if name not in known]:
            raise ConfigError(
                f"kv_connector_extra_config has no option {unknown[0]!r:.60}; "
                f"it takes {', '.join(known)}"
            )
        self.client = connect(**{k: v for k, v in options.items() if k not in _CONTRACT_OPTIONS})

    def stored(
        self, contracts: Sequence[EngineBlockContract], keys: Sequence[bytes]
    ) -> Future[Flags]:
        """Never waits. A flag for each key, since a sliding window is no prefix."""
        return self.client._resources.shards().contains_async(contracts, pack_keys(keys))

    def count(self, mistake: Error) -> None:
        """Once the engine runs, even a mistake is only a miss."""
        cause = Cause.INVALID if isinstance(mistake, InvalidArgument) else Cause.DENIED
        self.client._resources.shards().recorder.fault(Fault(cause, str(mistake)))
