"""Transfer, the engine's handle on a load or save, and the state that it shares with a worker."""

import contextlib
import threading
from typing import Any

from gpucache.base.deadline import Deadline
from gpucache.client.pages.interface import Pages
from gpucache.errors import Fault, InvalidArgument
from gpucache.memory.spans import Addresses


class Transfer:
    """One load or save, made by `PagedKV.load` or `PagedKV.save`. Any thread may call.

    The transfer may touch its pages until it is done. After that, whether it succeeded, failed,
    timed out or was cancelled, it never touches them again.
    """

    def __init__(self, state: "TransferState") -> None:
        self._state = state

    def done(self) -> bool:
        return self._state.done

    def result(self, timeout: float | None = None) -> int:
        """Return how many blocks were loaded or, for a save, the length of the prefix now stored.

        It waits no longer than the client's timeout. With a shorter `timeout` it may raise
        TimeoutError, and the transfer goes on. After a load, the pages beyond the result may hold
        anything, so discard whatever was computed from them.
        """
        return self._state.result(timeout)

    def wait_layer(self, layer: int, stream: Any = None) -> None:
        """Make a stream, by default the load's own, wait until this layer is in its pages.

        The call itself blocks until the layer's copies are queued or the transfer is done. So it
        returns after a failure too, and only `result` says how many blocks are good.
        """
        self._state.wait_layer(layer, stream)

    def cancel(self) -> None:
        """Ask the transfer to stop, without waiting for it.

        A save stores nothing that it reads after this call, so its pages may be reused at once. A
        load may still write to its pages until it is done. That takes about 50 ms at most, even if
        the server hangs, plus the time of the copies that are already on the GPU.
        """
        self._state.cancel()


class TransferState:
    """One transfer's progress, which the engine's threads share with PagedKV's worker.

    The engine calls `mark`, and what `Transfer` forwards. The worker calls `start`, waits for the
    engine, reports the layers as they arrive, and calls `finish`. A transfer that is refused or
    cancelled before `start` is finished by the engine's thread instead. `finish` wakes every waiter
    and destroys the transfer's CUDA events, whatever the outcome.
    """

    def __init__(
        self, pages: Pages, layers: int, page_ids: Addresses, deadline: Deadline, *, is_load: bool
    ) -> None:
        self.page_ids = page_ids
        self.deadline = deadline
        self.is_load = is_load
        self.done = False
        self._pages = pages
        self._layers = layers
        self._changed = threading.Condition()
        self._started = self._engine_is_ready = False
        self._outcome: int | BaseException = 0
        self._arrived: list[tuple[int, list[int]]] = []  # These are `layers_arrived`'s arguments.
        self._stream: int | None = None
        self._mark: int | None = None

    def mark(self, stream: Any) -> None:
        """Remember the engine's stream, and how much work is queued on it now."""
        self._stream, self._mark = self._pages.mark(stream) or (None, None)

    def start(self) -> bool:
        """Return False if the transfer has been cancelled and must not run."""
        with self._changed:
            self._started = True
            return not self.done

    def poll_engine(self) -> None:
        """Note whether the marked work is done already, so that `wait_for_engine` need not ask."""
        with contextlib.suppress(Fault):
            self.wait_for_engine(Deadline(0))

    def wait_for_engine(self, deadline: Deadline) -> None:
        """Wait until the work that was queued before `mark` is done."""
        if self._mark is not None and not self._engine_is_ready:
            self._pages.wait_for_mark(self._mark, deadline)
            self._engine_is_ready = True

    def layers_arrived(self, layers: int, events: list[int]) -> None:
        """Report that the first `layers` layers are in place once `events` have happened."""
        with self._changed:
            self._arrived.append((layers, events))
            self._changed.notify_all()

    def finish(self, outcome: int | BaseException) -> None:
        with self._changed:
            self._outcome, self.done = outcome, True
            self._changed.notify_all()
        events = [self._mark, *(event for _, events in self._arrived for event in events)]
        self._pages.discard([event for event in events if event is not None])

    def wait(self, timeout_s: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.done, timeout_s)

    def result(self, timeout_s: float | None) -> int:
        if not self.wait(timeout_s):
            raise TimeoutError("the transfer is still under way")
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def wait_layer(self, layer: int, stream: Any) -> None:
        if not 0 <= layer < self._layers:
            raise InvalidArgument(f"layer must be from 0 to {self._layers - 1}, not {layer}")
        with self._changed:
            self._changed.wait_for(lambda: self.done or any(n > layer for n, _ in self._arrived))
            if self.done:
                return
            events = next(events for layers, events in self._arrived if layers > layer)
            with contextlib.suppress(Fault):
                self._pages.order(self._stream if stream is None else stream, events)
                return
        self.wait(None)  # The driver could not order the stream, so this thread waits instead.

    def cancel(self) -> None:
        with self._changed:
            self.deadline.cancel()
            if not self._started and not self.done:
                self.finish(0)
