"""ShardedClient: sends each request to the shard that owns its keys. Any thread.

This is where a Fault stops: it is counted, and the caller gets a shorter prefix.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from gpucache.contract import EngineBlockContract, encode
from gpucache.cuda.device import Device
from gpucache.errors import Error, Fault, Unavailable
from gpucache.routing.lookup import Flags, Lookup, batches
from gpucache.routing.shard import Dialing, Shard
from gpucache.routing.transfer import Transfer
from gpucache.transport import messages
from gpucache.transport.addresses import Address
from gpucache.transport.control import wait
from gpucache.transport.deadline import Deadline

T = TypeVar("T")


class ShardedClient:
    def __init__(self, locate: Callable[[], Address], dialing: Dialing) -> None:
        self.tally = dialing.tally
        self._timeout_s = dialing.timeout_s
        self._shard = Shard(locate, dialing)
        _open_clients.add(self)
        try:
            with self._missing_on_fault():
                self._shard.session(self.deadline())
        except BaseException:
            self.close()
            raise

    def deadline(self) -> Deadline:
        return Deadline.after(self._timeout_s)

    def contains(self, contracts: Sequence[EngineBlockContract], keys: bytes) -> Flags:
        """For each key, whether all the contracts have it."""
        deadline, lookup = self.deadline(), Lookup(contracts, keys)
        if keys:
            with self._missing_on_fault():
                lookup.ask(self._shard.session(deadline).control)
                lookup.collect(deadline)
        return lookup.present

    def contains_async(
        self, contracts: Sequence[EngineBlockContract], keys: bytes
    ) -> Future[Flags]:
        """Never waits, not even to connect."""
        result: Future[Flags] = Future()
        result.set_running_or_notify_cancel()
        deadline, lookup = self.deadline(), Lookup(contracts, keys)
        if keys:
            with self._missing_on_fault():
                lookup.ask(self._shard.session(None).control)

        def collect() -> None:
            try:
                with self._missing_on_fault():
                    lookup.collect(deadline)
            except Error as mistake:
                result.set_exception(mistake)
            else:
                result.set_result(lookup.present)

        lookup.when_answered(collect)
        return result

    def transfer(
        self, contract: EngineBlockContract, keys: bytes, *, is_fill: bool, deadline: Deadline
    ) -> Transfer:
        """A put of the blocks that are missing, or a get of the stored prefix."""
        return Transfer(self._shard, self.tally, contract, keys, deadline, is_fill=is_fill)

    def invalidate(self, contract: EngineBlockContract, keys: bytes) -> int:
        deadline, confirmed = self.deadline(), 0
        with self._missing_on_fault():
            for batch in batches(keys, messages.MAX_KEYS):
                request = messages.Invalidate(encode(contract), batch)
                reply = wait(
                    self._shard.session(deadline).control.ask(request, messages.Counted), deadline
                )
                confirmed += reply.count
                if reply.cause is not None:
                    raise Fault(reply.cause, "the server invalidated fewer keys than asked")
        return confirmed

    def operate(self, request: messages.Message, expects: type[T]) -> T:
        """An operator's call, which has no miss to fall back on."""
        deadline = self.deadline()
        try:
            return wait(self._shard.session(deadline).control.ask(request, expects), deadline)
        except Fault as fault:
            raise Unavailable(f"{fault}; is gpucache-server running there?") from None

    def warm(self, device: Device) -> None:
        self._shard.warm(device)

    def close(self) -> None:
        _open_clients.discard(self)
        self._shard.close()

    @contextlib.contextmanager
    def _missing_on_fault(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self.tally.fault(fault)


def _after_fork() -> None:
    for client in _open_clients:
        client.tally.after_fork()
        client._shard.after_fork()


_open_clients: "weakref.WeakSet[ShardedClient]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
