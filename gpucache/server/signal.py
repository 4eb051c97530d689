"""Wakes the tasks that wait for something to change. Trio thread."""

import trio


class Signal:
    """Take `next` before looking at the state, then wait on it, and no change is missed."""

    def __init__(self) -> None:
        self.next = trio.Event()

    def notify(self) -> None:
        current, self.next = self.next, trio.Event()
        current.set()
