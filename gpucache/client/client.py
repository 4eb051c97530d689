"""Client: an engine's connection to the cache. Any thread may call."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from gpucache.base import packing
from gpucache.client import suspending
from gpucache.client.aio import AioClient
from gpucache.client.block_cache import BlockCache
from gpucache.client.resources import Resources
from gpucache.contract import EngineBlockContract, listed, pack_keys, prefix_length
from gpucache.errors import Cause, Fault, InvalidArgument, one_line
from gpucache.routing.lookup import Sources
from gpucache.routing.sharded_client import ShardedClient
from gpucache.routing.transfers.overflows import Overflows
from gpucache.routing.transfers.plan import Coding
from gpucache.routing.transfers.terms import checked_label
from gpucache.routing.watch import Watch
from gpucache.transport.stats import ClientIoStats
from gpucache.transport.wire.messages import MAX_CONTRACTS

T = TypeVar("T")
_MAX_PACKED_CONTRACTS = 1024  # whose overflows are remembered


class Client:
    """A connection to one server or to a fleet, made by `connect`. Any thread may call.

    After a server fails, calls to it miss until the client has reconnected, which it does by
    itself. A client that nobody closes is closed once nothing refers to it or to its caches.
    """

    def __init__(self, shards: ShardedClient, verify: bool = True) -> None:
        self._verifies = verify
        self._overflows_of = functools.lru_cache(_MAX_PACKED_CONTRACTS)(lambda _: Overflows())
        self._resources = Resources(shards)
        self._finalizer = weakref.finalize(self, _close_abandoned, self._resources)

    def cache(self, contract: EngineBlockContract, *, packed: bool = False) -> BlockCache:
        """The blocks of one contract. Any cache reads both raw and packed blocks.

        With `packed`, it saves bfloat16 in three quarters of the room, with no loss. A block that
        does not fit that is saved raw.
        """
        if not isinstance(packed, bool):
            raise InvalidArgument(f"packed must be True or False, not {packed!r:.60}")
        packs = packing.shrinks(_checked(contract).block_bytes) and packed
        coding = Coding(self._verifies, overflows=self._overflows_of(contract) if packs else None)
        return BlockCache(self, self._resources, contract, coding)

    @property
    def aio(self) -> AioClient:
        """`lookup`, `get` and `put` for asyncio programs."""
        return AioClient(self, self._resources)

    def lookup_async(
        self, contracts: Sequence[EngineBlockContract], keys: Iterable[bytes]
    ) -> Future[int]:
        """Ask for the length of the prefix that all of `contracts` have, without waiting.

        The future's callbacks run on the thread that reads replies, so they must not wait either.
        """
        return self._look_up(contracts, keys, lambda found: prefix_length(found != 0))

    def contains_async(
        self, contracts: Sequence[EngineBlockContract], keys: Iterable[bytes]
    ) -> Future[list[bool]]:
        """Like `lookup_async`, but says for each key whether it is stored."""
        return self._look_up(contracts, keys, lambda found: list((found != 0).tolist()))

    def locate_async(
        self, contracts: Sequence[EngineBlockContract], keys: Iterable[bytes]
    ) -> Future[bytes]:
        """Like `lookup_async`, but gives a byte for each key, which is its `Source`."""
        return self._look_up(contracts, keys, lambda found: found.tobytes())

    def watch(self, contracts: Sequence[EngineBlockContract]) -> Watch:
        """Follow which blocks the local server, or the only one, has in memory under them all."""
        return self._resources.shards().watch(_checked_list(contracts))

    def erase(self, label: str) -> bool:
        """Remove this tenant's blocks that were put with `label`, from every tier and shard.

        Returns True once every shard has confirmed it. After False, some may remain: call it again.
        """
        return not self._resources.shards().erase(checked_label(label)).faults

    def count_fault(self, cause: str, detail: str) -> None:
        """Count a shortfall that the caller met in `stats.faults`, and log the first of its cause.

        `cause` is one of the words in `stats.faults`. A running engine uses this for an `Error`
        that it must not raise, and for work that it sheds.
        """
        if cause not in list(Cause):
            raise InvalidArgument(f"cause must be one of {', '.join(Cause)}, not {cause!r:.60}")
        self._resources.recorder.fault(Fault(Cause(cause), one_line(str(detail))))

    def prepare_gpu(self, device: int = 0) -> None:
        """Take the fixed GPU staging now, before the engine sizes its own cache from what is free.

        Otherwise the first `register` takes it.
        """
        self._resources.gpu(device)

    def suspend(self) -> None:
        """Release the GPU staging and every mapped segment, for an engine's sleep or checkpoint.

        Once it returns, nothing touches GPU pages: their loads and saves miss until `resume`.
        """
        self._resources.suspend()

    def resume(self) -> None:
        """Undo `suspend`. Registered pages work again; segments are mapped in the background."""
        self._resources.resume()

    def suspend_server(
        self, *, timeout: float = suspending.DEFAULT_TIMEOUT_S, checkpoint: bool = True
    ) -> None:
        """Do what `gpucache suspend` does. The client needs the permission `operate`.

        This works only for a client of one server.
        """
        suspending.suspend(self._resources.shards(), timeout, checkpoint)

    def resume_server(self, *, timeout: float = suspending.DEFAULT_TIMEOUT_S) -> None:
        """Do what `gpucache resume` does."""
        suspending.resume(self._resources.shards(), timeout)

    @property
    def stats(self) -> ClientIoStats:
        return self._resources.stats()

    def close(self) -> None:
        """Wait for the transfers under way, then release every socket, mapping and tensor."""
        if self._finalizer.detach():
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _look_up(
        self,
        contracts: Sequence[EngineBlockContract],
        keys: Iterable[bytes],
        convert: Callable[[Sources], T],
    ) -> Future[T]:
        each = _checked_list(contracts)
        return self._resources.shards().locate_async(each, pack_keys(keys), convert)


def _close_abandoned(resources: Resources) -> None:
    if not threading.main_thread().is_alive():  # Python is exiting.
        resources.close()
        return
    # The collector runs in any thread, even one of ours that holds a lock which closing needs.
    threading.Thread(target=resources.close, name="gpucache-close", daemon=True).start()


def _checked_list(contracts: object) -> list[EngineBlockContract]:
    is_one = isinstance(contracts, EngineBlockContract)
    each = [contracts] if is_one else listed("contracts", contracts)
    if not 0 < len(each) <= MAX_CONTRACTS:
        raise InvalidArgument(f"give 1 to {MAX_CONTRACTS} contracts, not {len(each)}")
    return list(map(_checked, each))


def _checked(contract: object) -> EngineBlockContract:
    if not isinstance(contract, EngineBlockContract):
        raise InvalidArgument(f"expected an EngineBlockContract, not {type(contract).__name__}")
    return contract
