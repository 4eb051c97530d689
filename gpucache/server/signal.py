"""Wakes the tasks that wait for something to change. Trio thread."""

import trio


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
