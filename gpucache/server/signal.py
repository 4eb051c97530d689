"""Wakes the tasks that wait for something to change. Trio thread."""

import trio


class Bell:
    """Take `next_ring` before looking at the state, then wait on it, and no change is missed."""

    def __init__(self) -> None:
        self.next_ring = trio.Event()

    def ring(self) -> None:
        rung, self.next_ring = self.next_ring, trio.Event()
        rung.set()
