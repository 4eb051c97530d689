"""One lookup, which asks the local server if there is one, and then the keys' owners."""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.base.threads import JobQueue
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Error, Fault, without_traceback
from gpucache.routing.owners import OneServer, Owners, ShardPart, counted
from gpucache.routing.shard_connection import ClientContext
from gpucache.transport.control.requests import Requests
from gpucache.transport.wire import messages

T = TypeVar("T")

MAX_LOOKUP_THREADS = 32
MAX_QUEUED_LOOKUPS = 4096
_PROMPT_SHARE = 0.01  # A reply within this share of the timeout took no noticeable time.


class Source(IntEnum):
    """Where a load would get a block from. A later one is slower."""

    ABSENT = 0
    SHARED = 1
    """The memory of a server that this client maps."""
    TCP = 2
    """The memory of any other server."""
    COLD = 3
    """A server's cold tier."""


Sources = NDArray[np.uint8]  # a `Source` for each key


@dataclass(slots=True)
class _Question:
    """The requests to one shard, or why they could not be sent."""

    part: ShardPart
    control: Requests | None = None
    answers: list[Future[messages.Found]] = field(default_factory=list)
    failure: Exception | None = None


# A lookup stops where it has to wait: in a call that blocks, or for the replies to some questions.
_Wait = Callable[[], object] | list[_Question]
_Steps = Generator[_Wait, None, None]
_OnEnd = Callable[[Exception | None], None]


class Lookup:
    """Asks each source in turn until all keys are found. Call either `run` or `start`, once.

    Both follow `_steps`, and differ only in who waits. `run` blocks the caller's thread. After
    `start`, the lookup passes to the threads that read the replies, or to one of the pool's, but
    only one has it at a time. A shard that fails is counted and finds nothing, and the next source
    is still asked.
    """

    def __init__(
        self,
        sources: list[tuple[Owners, Deadline]],
        context: ClientContext,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
    ) -> None:
        self._sources = sources
        self._context = context
        self._prompt_until = sources[-1][1].share(_PROMPT_SHARE).at
        self._contracts = [encode(contract) for contract in contracts]
        self._step = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(contracts))
        self._keys = keys
        self._is_async = False
        self._found: Sources = np.zeros(len(keys) // KEY_BYTES, np.uint8)

    def run(self) -> Sources:
        steps = self._steps()
        return self._block(steps, next(steps, None))

    def start(self, threads: JobQueue, convert: Callable[[Sources], T]) -> Future[T]:
        """Begin without waiting. The lookup takes a thread only for a step that must block."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def on_end(error: Exception | None) -> None:
            if error is None:
                result.set_result(convert(self._found))
            else:
                result.set_exception(error)

        self._is_async = True
        self._advance(self._steps(), threads, on_end)
        return result

    def _steps(self) -> _Steps:
        for source, deadline in self._sources:
            if self._found.all():
                return
            for _ in range(2):  # A lookup pins nothing, so it is safe to repeat in a new epoch.
                if source.refreshing:
                    yield functools.partial(source.await_refresh, deadline)
                epoch = source.epoch
                with contextlib.closing(source.part_groups(self._keys)) as part_groups:
                    for parts in part_groups:
                        yield from self._ask_group(source, parts, deadline)
                if not source.refreshing and source.epoch == epoch:
                    break

    def _ask_group(self, source: Owners, parts: list[ShardPart], deadline: Deadline) -> _Steps:
        questions = [_Question(part) for part in parts]
        for question in questions:
            self._ask(question, None)
        unasked = [question for question in questions if question.failure]
        # A fleet's shards are dialled at their first use. Any other without a connection is down.
        may_connect = not isinstance(source, OneServer) and not all(
            each.part.shard.is_down for each in unasked
        )
        if unasked and (may_connect or not self._is_async):
            # Each shard gets a thread, so that one that is slow to connect delays no other.
            jobs = [functools.partial(self._ask, each, deadline) for each in unasked]
            yield functools.partial(self._context.pool.run, jobs)
        yield questions
        for question in questions:
            with counted(question.part.on_fault):
                self._collect(question, deadline)

    def _block(self, steps: _Steps, wait: _Wait | None) -> Sources:
        with contextlib.closing(steps):
            while wait is not None:
                if callable(wait):
                    wait()
                elif control := wait[-1].control:
                    control.read_inline(wait[-1].answers[-1])  # Listeners read the other replies.
                wait = next(steps, None)
        return self._found

    def _advance(self, steps: _Steps, threads: JobQueue, on_end: _OnEnd) -> None:
        try:
            wait = next(steps, None)
        except Error as mistake:
            on_end(mistake)
            return
        if wait is None:
            on_end(None)
            return
        # Without a waiting thread, a request has a whole timeout of its own. Once noticeable time
        # has passed, only a thread can keep the call within its deadline.
        if not callable(wait) and self._context.scheduler.now() <= self._prompt_until:
            _when_answered(wait, functools.partial(self._advance, steps, threads, on_end))
            return
        try:
            threads.add(functools.partial(self._finish, steps, wait, on_end))
        except Fault as fault:
            steps.close()
            self._context.recorder.fault(fault)
            on_end(None)

    def _finish(self, steps: _Steps, wait: _Wait, on_end: _OnEnd) -> None:
        try:
            self._block(steps, wait)
        except Exception as error:  # noqa: BLE001 - the future carries the error
            on_end(error)
        else:
            on_end(None)

    def _ask(self, question: _Question, deadline: Deadline | None) -> None:
        part, wait_ms = question.part, messages.wait_within(self._context.timeout_s)
        # An engine's scheduler asks without waiting, and will load the blocks next.
        terms = (part.epoch, wait_ms, self._is_async)
        try:
            control = part.shard.session(deadline).control
            question.answers = [
                control.ask(
                    messages.Lookup(self._contracts, keys, *terms), messages.Found, self._is_async
                )
                for keys in batches(part.keys, self._step)
            ]
            question.control, question.failure = control, None
        except (Fault, Error) as why:
            question.failure = without_traceback(why)

    def _collect(self, question: _Question, deadline: Deadline) -> None:
        if question.failure:
            raise without_traceback(question.failure)
        part = question.part
        for start, answer in zip(range(0, part.size, self._step), question.answers, strict=True):
            reply, count = deadline.wait(answer), min(self._step, part.size - start)
            sources = _bits(reply.present, count)
            sources *= np.uint8(Source.SHARED if part.shard.attached else Source.TCP)
            if reply.cold:
                sources[(sources != 0) & (_bits(reply.cold, count) != 0)] = Source.COLD
            chosen = slice(start, start + count)
            at = chosen if part.positions is None else part.positions[chosen]
            self._found[at] = np.where(self._found[at], self._found[at], sources)
            if reply.cause is not None:
                raise Fault(reply.cause, "the server looked up fewer keys than asked")


def _bits(packed: bytes, count: int) -> NDArray[np.uint8]:
    # NumPy pads a short reply with zeros, unless it is empty.
    return np.unpackbits(np.frombuffer(packed or b"\0", np.uint8), count=count, bitorder="little")


def _when_answered(questions: list[_Question], then: Callable[[], None]) -> None:
    """Call `then` once, as soon as every request that was sent is answered or has failed."""
    answers = [answer for each in questions for answer in each.answers]
    pending = threading.Semaphore(len(answers))

    def one_done(_: object = None) -> None:
        if not pending.acquire(blocking=False):
            then()

    for answer in answers:
        answer.add_done_callback(one_done)
    one_done()


def batches(keys: bytes, count: int) -> Iterator[bytes]:
    """Cut packed keys into pieces of at most `count` keys."""
    step = count * KEY_BYTES
    return (keys[start : start + step] for start in range(0, len(keys), step))
