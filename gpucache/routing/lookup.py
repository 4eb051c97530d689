"""One lookup on one shard, as pipelined requests. The caller's thread, then any."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Fault
from gpucache.transport import messages
from gpucache.transport.control import Control, wait
from gpucache.transport.deadline import Deadline

Flags = NDArray[np.bool_]


class Lookup:
    def __init__(self, contracts: Sequence[EngineBlockContract], keys: bytes) -> None:
        self.present: Flags = np.zeros(len(keys) // KEY_BYTES, np.bool_)  # right after a Fault too
        self._contracts = [encode(contract) for contract in contracts]
        self._keys = keys
        self._step = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(contracts))
        self._answers: list[Future[messages.Found]] = []

    def ask(self, control: Control) -> None:
        for batch in batches(self._keys, self._step):
            request = messages.Lookup(self._contracts, batch)
            self._answers.append(control.ask(request, messages.Found))

    def collect(self, deadline: Deadline) -> None:
        for index, answer in enumerate(self._answers):
            found = wait(answer, deadline)
            part = self.present[index * self._step : (index + 1) * self._step]
            bits = np.unpackbits(np.frombuffer(found.present, np.uint8), bitorder="little")
            part[: len(bits)] = bits[: len(part)]
            if found.cause is not None:
                raise Fault(found.cause, "the server looked up fewer keys than asked")

    def when_answered(self, then: Callable[[], None]) -> None:
        """Call `then`, once, as soon as `collect` would not wait."""
        pending = threading.Semaphore(len(self._answers))

        def one_done(_: object = None) -> None:
            if not pending.acquire(blocking=False):
                then()

        for answer in self._answers:
            answer.add_done_callback(one_done)
        one_done()


def batches(keys: bytes, count: int) -> Iterator[bytes]:
    step = count * KEY_BYTES
    return (keys[start : start + step] for start in range(0, len(keys), step))
