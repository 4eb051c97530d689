"""Transfer, the engine's handle on a load or save, and the state that it shares with a worker."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from gpucache.base.deadline import Deadline
from gpucache.client.pages.interface import Pages
from gpucache.errors import Fault, InvalidArgument
from gpucache.memory.spans import Addresses
from gpucache.routing.transfers.terms import Terms


class Transfer:
    """One load or save, made by a `PagedKV`. Any thread may call.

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

    def timing(self) -> tuple[float, float] | None:
        """When the transfer began and ended, by `time.monotonic`; None until it has done both.

        The time that it spent in the queue or waiting for the engine's stream is left out.
        """
        state = self._state
        if not state.done or state.began_at is None:
            return None
        return min(state.began_at + state.mark.waited_s, state.ended_at), state.ended_at

    def cancel(self) -> None:
        """Ask the transfer to stop, without waiting for it.

        A save stores nothing that it reads after this call, so its pages may be reused at once. A
        load may still write to its pages until it is done. That takes about 50 ms at most, even if
        the server hangs, plus the time of the copies that are already on the GPU.
        """
        self._state.cancel()


class Mark:
    """The work that was on the engine's stream when a batch was queued. Any thread may wait.

    A wait that raises a Fault changes nothing. Whoever ends the batch's last transfer calls
    `discard`.
    """

    def __init__(self, pages: Pages, pause_s: float) -> None:
        self.stream: int | None = None
        self.waited_s = 0.0
        self._pages = pages
        self._pause_s = pause_s
        self._event: int | None = None
        self._is_done = False

    def record(self, stream: Any) -> None:
        self.stream, self._event = self._pages.mark(stream) or (None, None)

    def wait(self, deadline: Deadline) -> None:
        if not self._is_done and self._event is not None:
            began = time.monotonic()
            self._pages.wait_for_mark(self._event, deadline, self._pause_s)
            self._is_done, self.waited_s = True, max(self.waited_s, time.monotonic() - began)

    def discard(self) -> None:
        event, self._event = self._event, None
        if event is not None:
            self._pages.discard([event])


class TransferState:
    """One transfer's progress, which the engine's threads share with the thread that runs it.

    The engine calls what `Transfer` forwards. A `Batch` calls `start`, reports the layers as they
    arrive, and calls `finish`, or `pause` if another batch is to try again. A transfer that is
    cancelled while no batch is moving it is finished by the engine's thread instead. `finish` wakes
    every waiter and destroys the layers' CUDA events, whatever the outcome.
    """

    def __init__(
        self, pages: Pages, layers: int, keys: bytes, page_ids: Addresses, mark: Mark
    ) -> None:
        self.keys = keys
        self.terms: Terms | None = None  # of a save
        self.page_ids = page_ids  # It has a row for each key.
        self.mark = mark
        self.done = self.cancelled = False
        self.good = 0  # the prefix that its batches so far have loaded or found stored
        self.began_at: float | None = None
        self.ended_at = 0.0
        self.on_dropped: Callable[[], None] | None = None  # called if a cancel finishes it
        self._pages = pages
        self._layers = layers
        self._changed = threading.Condition()
        self._moving_until: Deadline | None = None
        self._outcome: int | BaseException = 0
        self._arrived: list[tuple[int, list[int]]] = []  # These are `layers_arrived`'s arguments.

    def start(self, deadline: Deadline) -> bool:
        """Have a cancel end this deadline from now on. Return False if one has come already."""
        with self._changed:
            if not self.done:
                self._moving_until, self.began_at = deadline, self.began_at or time.monotonic()
            return not self.done

    def pause(self) -> bool:
        """Undo `start`, unless the transfer has been cancelled. Return whether it was undone."""
        with self._changed:
            if not self.cancelled:
                self._moving_until = None
            return not self.cancelled

    def layers_arrived(self, layers: int, events: list[int]) -> None:
        """Report that the first `layers` layers are in place once `events` have happened."""
        with self._changed:
            self._arrived.append((layers, events))
            self._changed.notify_all()

    def finish(self, outcome: int | BaseException) -> None:
        """Only the first outcome counts."""
        with self._changed:
            if self.done:
                return
            self._outcome, self.ended_at, self.on_dropped = outcome, time.monotonic(), None
            self.done = True
            self._changed.notify_all()
        if self._arrived:
            self._pages.discard([event for _, events in self._arrived for event in events])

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
                self._pages.order(self.mark.stream if stream is None else stream, events)
                return
        self.wait(None)  # The driver could not order the stream, so this thread waits instead.

    def cancel(self) -> None:
        with self._changed:
            if self.done:
                return
            self.cancelled = True
            if self._moving_until is not None:
                self._moving_until.cancel()
                return
            on_dropped = self.on_dropped
            self.finish(self.good)
        if on_dropped:
            on_dropped()
