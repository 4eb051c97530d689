"""Sends one lookup's requests to a group of shards, and collects their replies."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Error, Fault, without_traceback
from gpucache.routing.fan_out import FanOut
from gpucache.routing.owners import Flags, ShardPart, counted
from gpucache.transport.control.requests import Requests
from gpucache.transport.wire import messages


class Lookup:
    """The requests to one group of shards, which set the flags in `present` of the keys found.

    One thread at a time uses it. A blocking lookup calls `ask_early` and `finish`. An asynchronous
    one calls `ask_early` and `when_answered`, and then `collect` on the thread that read the last
    reply. A shard's Fault is counted, and leaves the flags of its unanswered keys as they were.
    """

    def __init__(
        self,
        contracts: Sequence[EngineBlockContract],
        parts: list[ShardPart],
        present: Flags,
        *,
        refill: bool,
        calls_back: bool = False,
    ) -> None:
        self._contracts = [encode(contract) for contract in contracts]
        self._step = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(contracts))
        self._parts = parts
        self._present = present
        self._refill = refill
        self._calls_back = calls_back
        self._answers: list[list[Future[messages.Found]]] = [[] for _ in parts]
        self._last_asked: tuple[Requests, Future[messages.Found]] | None = None
        self._unasked: dict[int, Exception] = {}

    def ask_early(self) -> None:
        """Ask the shards that are connected, without waiting."""
        for index in range(len(self._parts)):
            self._ask(index, None)

    def finish(self, fan_out: FanOut, deadline: Deadline) -> None:
        """Connect to and ask the remaining shards, and collect all the replies."""
        # Each shard gets a thread, so that one that is slow to connect does not delay the others.
        if self._unasked:
            fan_out.run([functools.partial(self._ask, index, deadline) for index in self._unasked])
        if self._last_asked:  # The other shards' listeners read their replies meanwhile.
            control, answer = self._last_asked
            control.read_inline(answer)
        self.collect(deadline)

    def collect(self, deadline: Deadline) -> None:
        for index, part in enumerate(self._parts):
            with counted(part.on_fault):
                if why := self._unasked.get(index):
                    raise without_traceback(why)
                self._collect(part, self._answers[index], deadline)
        # The futures' callbacks refer to this lookup, so keeping them would make a cycle.
        self._answers, self._last_asked = [], None

    def when_answered(self, then: Callable[[], None]) -> None:
        """Call `then` once, as soon as every request that was sent is answered or has failed.

        The lookup must have been made with `calls_back`.
        """
        answers = [answer for each in self._answers for answer in each]
        pending = threading.Semaphore(len(answers))

        def one_done(_: object = None) -> None:
            if not pending.acquire(blocking=False):
                then()

        for answer in answers:
            answer.add_done_callback(one_done)
        one_done()

    def _ask(self, index: int, deadline: Deadline | None) -> None:
        part = self._parts[index]
        terms = (part.epoch, messages.wait_within(part.shard.context.timeout_s), self._refill)
        try:
            control = part.shard.session(deadline).control
            requests = (
                messages.Lookup(self._contracts, batch, *terms)
                for batch in batches(part.keys, self._step)
            )
            self._answers[index] = [
                control.ask(each, messages.Found, self._calls_back) for each in requests
            ]
            self._last_asked = control, self._answers[index][-1]
            self._unasked.pop(index, None)
        except (Fault, Error) as why:
            self._unasked[index] = without_traceback(why)

    def _collect(
        self, part: ShardPart, answers: list[Future[messages.Found]], deadline: Deadline
    ) -> None:
        for start, answer in zip(range(0, part.size, self._step), answers, strict=True):
            reply = deadline.wait(answer)
            bits = np.unpackbits(np.frombuffer(reply.present, np.uint8), bitorder="little")
            found = start + bits[: min(self._step, part.size - start)].nonzero()[0]
            self._present[found if part.positions is None else part.positions[found]] = True
            if reply.cause is not None:
                raise Fault(reply.cause, "the server looked up fewer keys than asked")


def batches(keys: bytes, count: int) -> Iterator[bytes]:
    """Cut packed keys into pieces of at most `count` keys."""
    step = count * KEY_BYTES
    return (keys[start : start + step] for start in range(0, len(keys), step))
