"""Transfer: the engine's handle on one load or save. The engine's threads, and one worker."""

import contextlib
import threading
from typing import Any

from gpucache.base.deadline import Deadline
from gpucache.client.pages.interface import Pages
from gpucache.errors import Fault, InvalidArgument
from gpucache.memory.spans import Addresses


class Transfer:
    """Made by `PagedKV.load` and `PagedKV.save`.

    Its pages are its own until it is done. Then, whether it succeeded, failed, timed out or was
    cancelled, nothing touches them again.
    """

    def __init__(self, state: "TransferState") -> None:
        self._state = state

    def done(self) -> bool:
        return self._state.done

    def result(self, timeout: float | None = None) -> int:
        """The blocks loaded, or the length of the prefix now stored.

        Waits no longer than the client's timeout. With a shorter `timeout` it may raise
        TimeoutError, and the transfer goes on. After a load, discard whatever used the other pages.
        """
        return self._state.result(timeout)

    def wait_layer(self, layer: int, stream: Any = None) -> None:
        """Order a stream, by default the load's own, after this layer's arrival. Never hangs.

        It returns after a failure too: `result` says how many blocks are good.
        """
        self._state.wait_layer(layer, stream)

    def cancel(self) -> None:
        """Stop soon. A save stores nothing that it reads from here on; a load must become done."""
        self._state.cancel()


class TransferState:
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
        self._started = self._followed = False
        self._outcome: int | BaseException = 0
        self._arrived: list[tuple[int, list[int]]] = []  # layers, and the events after them
        self._stream: int | None = None
        self._mark: int | None = None

    def mark(self, stream: Any) -> None:
        self._stream, self._mark = self._pages.mark(stream) or (None, None)

    def start(self) -> bool:
        with self._changed:
            self._started = True
            return not self.done

    def glance_at_engine(self) -> None:
        with contextlib.suppress(Fault):
            self.follow_engine(Deadline(0))

    def follow_engine(self, deadline: Deadline) -> None:
        if self._mark is not None and not self._followed:
            self._pages.reach(self._mark, deadline)
            self._followed = True

    def layers_arrived(self, layers: int, events: list[int]) -> None:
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
        self.wait(None)

    def cancel(self) -> None:
        with self._changed:
            self.deadline.cancelled = True
            if not self._started and not self.done:
                self.finish(0)
