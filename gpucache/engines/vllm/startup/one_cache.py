"""Checks that an engine's scheduler sees what its workers store. Both run it once, at start-up.

The scheduler looks up the blocks of all ranks with its own client. If a worker on another node has
a server of its own, nothing ever hits. Addresses cannot tell, since one address may name a server
on each node, and one server may have many. So each worker stores a marker of a few bytes under a
random key, and the scheduler looks the markers up and removes them.
"""

import contextlib
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpucache import KEY_BYTES, Client, ConfigError, EngineBlockContract, PermissionDenied

_log = logging.getLogger("gpucache")
_ONE_NODE_EXECUTORS = ("uni", "mp", "external_launcher")  # Ray, for one, ignores --nnodes.


@dataclass(frozen=True, slots=True)
class CacheMarker:
    """What one worker left in its cache."""

    host: str
    contract: EngineBlockContract
    key: bytes | None  # None if the worker could not store it on all of its servers
    epoch: int  # the fleet's, or 0 for a single server


def describe_cache(client: Client, config: Any) -> CacheMarker | None:
    """Stores a worker's marker. Returns None for an engine on one node, which needs none."""
    parallel = config.parallel_config
    if parallel.nnodes == 1 and parallel.distributed_executor_backend in _ONE_NODE_EXECUTORS:
        return None
    contract = EngineBlockContract(
        model="gpucache start-up marker",
        revision="1",
        dtype="uint8",
        layers=1,
        kv_heads=1,
        head_dim=1,
        block_tokens=1,
        namespace=config.kv_transfer_config.get_from_extra_config("namespace", "default"),
    )
    key, faults, stored = os.urandom(KEY_BYTES), client.stats.faults, 0
    with contextlib.suppress(PermissionDenied):  # An engine that only loads may lack the right.
        stored = client.cache(contract).put([key], [bytes(contract.block_bytes)])
    # After a fault, the marker may be only on the worker's `local` server.
    is_stored = stored and client.stats.faults == faults
    return CacheMarker(
        socket.gethostname(), contract, key if is_stored else None, client.stats.epoch
    )


def check_one_cache(own: Client, workers: Sequence[CacheMarker | None]) -> None:
    """Raises if the scheduler's client lacks a marker that it should have. In doubt, it warns."""
    apart, unknown = set(), set()
    for marker in filter(None, workers):
        is_seen = _take(own, marker)
        if is_seen is None:
            unknown.add(marker.host)
        elif not is_seen:
            apart.add(marker.host)
    if apart:
        raise ConfigError(
            f"vLLM's scheduler on {socket.gethostname()} cannot see the blocks that its workers on "
            f"{', '.join(sorted(apart))} store, so nothing would hit; give every node the address "
            "of one server or of one fleet, and name a node's own server as local"
        )
    if unknown:
        _log.warning(
            "gpucache: cannot check that vLLM's workers on %s use the scheduler's server or fleet, "
            "because a server is down, full or read-only, or the fleet is changing; if they do "
            "not, nothing will hit",
            ", ".join(sorted(unknown)),
        )


def _take(client: Client, marker: CacheMarker) -> bool | None:
    """Removes the marker. Returns whether it was there, or None if there is no telling."""
    if marker.key is None:
        return None
    blocks, faults = client.cache(marker.contract), client.stats.faults
    if blocks.lookup([marker.key]):
        with contextlib.suppress(PermissionDenied):  # Then it stays until it is evicted.
            blocks.invalidate([marker.key])
        return True
    stats = client.stats
    # In another epoch of the same fleet, the key may have another owner.
    is_changing = marker.epoch and stats.epoch and marker.epoch != stats.epoch
    return None if is_changing or stats.faults != faults else False
