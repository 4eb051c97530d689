"""The chains that an engine has seen, and how much of each a router has been told of.

The thread of events.py runs it. It does no I/O and does not import vLLM.

A router keeps a tree, and can place a block only under its parent. So a block is told of only while
all the blocks before it are held too, which is also when it can hit.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Run(Generic[T]):
    """The blocks that one request added to the chains. `first` counts the blocks before them."""

    parent: "Run[T] | None"  # It has the block just before, though perhaps not as its last.
    first: int
    keys: Sequence[bytes]
    content: T
    told: int = 0  # how many of its leading blocks the router knows
    children: "dict[Run[T], None]" = field(default_factory=dict)


Change = tuple[Run[T], int, int]  # a run, with how many blocks were told before and are now


class Chains(Generic[T]):
    """A tree of runs. One thread calls it, and no call fails.

    Each call returns its changes in the order in which to tell them: a chain's tail is removed
    before its head, and stored after it.
    """

    def __init__(self) -> None:
        self._runs: dict[bytes, Run[T]] = {}  # by each of their keys
        self._by_use: OrderedDict[Run[T], None] = OrderedDict()  # A parent follows its children.
        self._held: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._runs)

    def count_known(self, keys: Sequence[bytes]) -> int:
        return bisect.bisect_left(keys, True, key=lambda each: each not in self._runs)

    def add(self, keys: Sequence[bytes], content: T) -> None:
        """Adds a chain's blocks after the known ones, which `content` describes."""
        first = self.count_known(keys)
        run = Run(self._runs[keys[first - 1]] if first else None, first, keys[first:], content)
        if run.parent:
            run.parent.children[run] = None
        self._runs.update(dict.fromkeys(run.keys, run))
        self._by_use[run] = None
        self.use(keys[-1])

    def use(self, key: bytes) -> None:
        """Makes the chain that ends here the last to be forgotten."""
        run: Run[T] | None = self._runs[key]
        while run:
            self._by_use.move_to_end(run)
            run = run.parent

    def forget_oldest(self) -> Run[T]:
        """The caller must tell the router that the run's `told` blocks are gone."""
        run, _ = self._by_use.popitem(last=False)
        if run.parent:
            del run.parent.children[run]
        for key in run.keys:
            del self._runs[key]
        self._held.difference_update(run.keys)
        return run

    def update(self, held: Mapping[bytes, bool]) -> list[Change[T]]:
        """Takes the blocks that have come or gone."""
        for key, is_held in held.items():
            (self._held.add if is_held else self._held.discard)(key)
        changes = sorted(self._settle({self._runs[key] for key in held}), key=_depth)
        removals = [each for each in reversed(changes) if each[2] < each[1]]
        return removals + [each for each in changes if each[2] > each[1]]

    def retell(self) -> list[Change[T]]:
        """All that was told, for a router that has dropped it."""
        return [(run, 0, run.told) for run in reversed(self._by_use) if run.told]

    def _settle(self, runs: Iterable[Run[T]]) -> Iterator[Change[T]]:
        due = sorted(runs, key=lambda run: -run.first)  # Each is taken after those above it.
        while due:
            run = due.pop()
            parent, told = run.parent, 0
            if parent is None or parent.first + parent.told >= run.first:
                absent = (n for n, key in enumerate(run.keys) if key not in self._held)
                told = next(absent, len(run.keys))
            if told != run.told:
                yield run, run.told, told
                run.told = told
                due += run.children


def _depth(change: Change[T]) -> int:
    return change[0].first
