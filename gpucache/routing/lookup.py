"""One lookup, which asks the local server if there is one, and then the server or the fleet."""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.base.threads import JobQueue
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Cause, Error, Fault, without_traceback
from gpucache.routing.locator import Locator
from gpucache.routing.owners import OneServer, ShardPart, batches
from gpucache.routing.routes import NOBODY
from gpucache.routing.search import Query
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.transfers.plan import SHARD_TROUBLES
from gpucache.transport.control.requests import Requests
from gpucache.transport.wire import messages
from gpucache.transport.wire.messages import Purpose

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
    """The requests to one server, or why they could not be sent."""

    part: ShardPart
    control: Requests | None = None
    answers: list[Future[messages.Found]] = field(default_factory=list)
    failure: Exception | None = None


# A lookup stops where it has to wait: in a call that blocks, or for the replies to a question.
_Wait = Callable[[], object] | _Question
_Steps = Generator[_Wait, None, None]
_OnEnd = Callable[[Exception | None], None]


class Lookup:
    """Asks each source in turn until all keys are found. Call either `run` or `start`, once.

    Both follow `_steps`, and differ only in who waits. `run` blocks the caller's thread. After
    `start`, the lookup passes to the threads that read the replies, or to one of the pool's, but
    only one has it at a time. A shard that fails is counted and finds nothing, and the next source
    is still asked. With `first_knows_all`, it is asked only if the first did not answer for a key.
    """

    def __init__(
        self,
        sources: list[tuple[OneServer | Locator, Deadline]],
        context: ClientContext,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        first_knows_all: bool = False,
    ) -> None:
        self._sources = sources
        self._context = context
        self._prompt_until = sources[-1][1].share(_PROMPT_SHARE).at
        self._contracts = contracts
        self._step = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(contracts))
        self._keys = keys
        self._first_knows_all = first_knows_all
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
            if isinstance(source, Locator):
                yield functools.partial(self._search, source, deadline)
                continue
            question, is_open = _Question(source.part(self._keys)), False
            self._ask(question, None)
            if question.failure and not self._is_async:
                yield functools.partial(self._ask, question, deadline)
            yield question
            try:
                if cause := self._collect(question, deadline):
                    is_open = cause is Cause.NOT_OWNER
                    question.part.on_fault(
                        Fault(cause, "the server looked up fewer keys than asked")
                    )
            except Fault as fault:
                is_open = fault.cause in SHARD_TROUBLES
                question.part.on_fault(fault)
            if self._first_knows_all and not is_open:
                return

    def _block(self, steps: _Steps, wait: _Wait | None) -> Sources:
        with contextlib.closing(steps):
            while wait is not None:
                if callable(wait):
                    wait()
                elif wait.control:
                    wait.control.read_inline(wait.answers[-1])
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

    def _search(self, locator: Locator, deadline: Deadline) -> None:
        purpose = Purpose.PREFETCH if self._is_async else Purpose.LOOKUP
        wait_ms = messages.wait_within(self._context.timeout_s)
        if search := locator.search(Query(self._contracts, self._keys, purpose, wait_ms), deadline):
            sources = np.full(search.holders.shape, Source.TCP, np.uint8)
            for place in search.mapped:
                sources[search.holders == place] = Source.SHARED
            sources[search.is_cold] = Source.COLD
            slowest = sources.max(axis=0) * (search.holders != NOBODY).all(axis=0)
            self._found[:] = np.where(self._found, self._found, slowest)

    def _ask(self, question: _Question, deadline: Deadline | None) -> None:
        part, wait_ms = question.part, messages.wait_within(self._context.timeout_s)
        # An engine's scheduler asks without waiting, and will load the blocks next.
        contracts, terms = list(map(encode, self._contracts)), (0, wait_ms, self._is_async)
        try:
            control = part.shard.session(deadline).control
            question.answers = [
                control.ask(
                    messages.Lookup(contracts, keys, *terms), messages.Found, self._is_async
                )
                for keys in batches(part.keys, self._step)
            ]
            question.control, question.failure = control, None
        except (Fault, Error) as why:
            question.failure = without_traceback(why)

    def _collect(self, question: _Question, deadline: Deadline) -> Cause | None:
        """Take the answers in, and return the cause if the server gave one."""
        if question.failure:
            raise without_traceback(question.failure)
        part = question.part
        for start, answer in zip(range(0, part.size, self._step), question.answers, strict=True):
            reply, count = deadline.wait(answer), min(self._step, part.size - start)
            sources = messages.unpack_bits(reply.present, count)
            sources *= np.uint8(Source.SHARED if part.shard.attached else Source.TCP)
            for bits, source in ((reply.remote, Source.TCP), (reply.cold, Source.COLD)):
                if bits:
                    sources[(sources != 0) & (messages.unpack_bits(bits, count) != 0)] = source
            at = slice(start, start + count)
            self._found[at] = np.where(self._found[at], self._found[at], sources)
            if reply.cause is not None:
                return reply.cause
        return None


def _when_answered(question: _Question, then: Callable[[], None]) -> None:
    """Call `then` once, as soon as every request that was sent is answered or has failed."""
    pending = threading.Semaphore(len(question.answers))

    def one_done(_: object = None) -> None:
        if not pending.acquire(blocking=False):
            then()

    for answer in question.answers:
        answer.add_done_callback(one_done)
    one_done()
