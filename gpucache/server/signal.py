"""Wakes the tasks that wait for something to change. Trio thread."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")


class Signal:
    """An event that can be set again and again. Only the trio thread calls it, and no call fails.

    A task takes `next`, looks at the state, and then waits on what it took. That way it cannot miss
    a change between the look and the wait.
    """

    def __init__(self) -> None:
        self.next = trio.Event()

    def notify(self) -> None:
        current, self.next = self.next, trio.Event()
        current.set()


def from_any_thread(callback: Callable[[T], None]) -> Callable[[T], None]:
    """Returns a function that has `callback` run soon on the trio thread, unless that has ended."""
    token = trio.lowlevel.current_trio_token()

    def call_soon(argument: T) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(callback, argument)

    return call_soon
