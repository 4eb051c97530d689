"""ShardedClient: sends each request to the shard that owns its keys. Any thread.

This is where a Fault stops: it is counted, and the caller gets a shorter prefix.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.cuda.device import Device
from gpucache.errors import Error, Fault, Unavailable
from gpucache.routing.shard import Dialing, Shard
from gpucache.routing.transfer import Mover, Transfer
from gpucache.transport import messages
from gpucache.transport.addresses import Address
from gpucache.transport.control import wait
from gpucache.transport.deadline import Deadline

T = TypeVar("T")
Flags = NDArray[np.bool_]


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
        deadline, present = self.deadline(), np.zeros(len(keys) // KEY_BYTES, np.bool_)
        with self._missing_on_fault():
            self._shard.session(deadline)
            return wait(self.contains_async(contracts, keys), deadline)
        return present

    def contains_async(
        self, contracts: Sequence[EngineBlockContract], keys: bytes
    ) -> Future[Flags]:
        """For each key, whether all the contracts have it. Never waits, not even to connect."""
        result: Future[Flags] = Future()
        result.set_running_or_notify_cancel()
        present = np.zeros(len(keys) // KEY_BYTES, np.bool_)
        step = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(contracts))
        encoded = [encode(contract) for contract in contracts]
        answers: list[Future[messages.Found]] = []
        with self._missing_on_fault():
            control = self._shard.session(None).control
            for batch in _batches(keys, step):
                answers.append(control.ask(messages.Lookup(encoded, batch), messages.Found))

        def collect() -> None:
            try:
                with self._missing_on_fault():
                    for index, answer in enumerate(answers):
                        found, part = answer.result(), present[index * step : (index + 1) * step]
                        bits = np.frombuffer(found.present, np.uint8)
                        part[:] = (
                            np.unpackbits(bits, count=len(part), bitorder="little")
                            if len(bits)
                            else 0
                        )
                        if found.cause is not None:
                            raise Fault(found.cause, "the server looked up fewer keys than asked")
            except Error as mistake:
                result.set_exception(mistake)
            else:
                result.set_result(present)

        _when_all_done(answers, collect)
        return result

    def get(
        self, contract: EngineBlockContract, keys: bytes, mover: Mover, deadline: Deadline
    ) -> int:
        """Pin the stored prefix and let `mover` read it. Returns the blocks read."""
        return self._transfer(contract, keys, mover, deadline, is_fill=False)

    def put(
        self, contract: EngineBlockContract, keys: bytes, mover: Mover, deadline: Deadline
    ) -> int:
        """Let `mover` write the blocks that are missing. Returns the prefix now stored."""
        return self._transfer(contract, keys, mover, deadline, is_fill=True)

    def invalidate(self, contract: EngineBlockContract, keys: bytes) -> int:
        deadline, confirmed = self.deadline(), 0
        with self._missing_on_fault():
            for batch in _batches(keys, messages.MAX_KEYS):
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

    def _transfer(
        self,
        contract: EngineBlockContract,
        keys: bytes,
        mover: Mover,
        deadline: Deadline,
        *,
        is_fill: bool,
    ) -> int:
        transfer = None
        if keys:
            with self._missing_on_fault():
                transfer = Transfer(self._shard, contract, keys, deadline, is_fill=is_fill)
                (transfer.put if is_fill else transfer.get)(mover)
        return transfer.done if transfer else 0

    @contextlib.contextmanager
    def _missing_on_fault(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self.tally.fault(fault)


def _batches(keys: bytes, count: int) -> Iterator[bytes]:
    step = count * KEY_BYTES
    return (keys[start : start + step] for start in range(0, len(keys), step))


def _when_all_done(futures: Sequence[Future[T]], then: Callable[[], None]) -> None:
    pending = threading.Semaphore(len(futures))

    def one_done(_: object = None) -> None:
        if not pending.acquire(blocking=False):
            then()

    for future in futures:
        future.add_done_callback(one_done)
    one_done()


def _after_fork() -> None:
    for client in _open_clients:
        client.tally.after_fork()
        client._shard.after_fork()


_open_clients: "weakref.WeakSet[ShardedClient]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
