"""The client's calls for asyncio programs. An event loop's thread calls, and never waits."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from gpucache.base.threads import run_into
from gpucache.client.block_cache import BlockCache
from gpucache.client.resources import Resources
from gpucache.contract import EngineBlockContract, listed
from gpucache.errors import Fault

T = TypeVar("T")


class _Client(Protocol):
    def cache(self, contract: EngineBlockContract, *, packed: bool = False) -> BlockCache: ...

    def lookup_async(self, contracts: Any, keys: Iterable[bytes]) -> Future[int]: ...


class AioClient:
    """`Client.aio`. Any event loop may call, and results and errors are those of `BlockCache`.

    Gets and puts run on the client's threads. One that is cancelled while it runs ends first, so
    nothing touches a put's buffers after its `await` is over.
    """

    def __init__(self, client: _Client, resources: Resources) -> None:
        self._client = client
        self._resources = resources

    async def lookup(
        self, contract: EngineBlockContract | Sequence[EngineBlockContract], keys: Iterable[bytes]
    ) -> int:
        """The length of the stored prefix. Of several contracts, all must have it."""
        return await asyncio.wrap_future(self._client.lookup_async(contract, keys))

    async def get(self, contract: EngineBlockContract, keys: Iterable[bytes]) -> list[memoryview]:
        """The stored prefix's blocks."""
        get = functools.partial(self._client.cache(contract).get, listed("keys", keys))
        return await self._run(get, if_busy=[])

    async def put(
        self,
        contract: EngineBlockContract,
        keys: Iterable[bytes],
        blocks: Iterable[Any],
        *,
        packed: bool = False,
        label: str | None = None,
        ttl_s: float | None = None,
        keep: bool = False,
    ) -> int:
        """Store the blocks, and return the length of the prefix that is now stored."""
        cache = self._client.cache(contract, packed=packed)
        arguments = listed("keys", keys), listed("blocks", blocks)
        put = functools.partial(cache.put, *arguments, label=label, ttl_s=ttl_s, keep=keep)
        return await self._run(put, if_busy=0)

    async def _run(self, call: Callable[[], T], *, if_busy: T) -> T:
        future: Future[T] = Future()
        try:
            self._resources.shards().calls.add(functools.partial(run_into, future, call))
        except Fault as fault:
            self._resources.recorder.fault(fault)
            return if_busy
        ended = asyncio.wrap_future(future)
        try:
            return await asyncio.shield(ended)
        except asyncio.CancelledError:
            future.cancel()  # This succeeds only if the call has not begun.
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([ended])
            raise
