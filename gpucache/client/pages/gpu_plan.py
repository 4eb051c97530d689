"""What the kernels must know of one layout, and how its blocks are cut into bands. Any thread.

The tables are the same for every block, so they are uploaded once, at `register`.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from gpucache.base import packing
from gpucache.base.packing import FRAME_BYTES
from gpucache.client.pages.interface import layer_groups
from gpucache.client.pages.layout import Layout, Part
from gpucache.cuda.crc_factors import crc_factors, crc_of_zeros
from gpucache.memory.spans import Addresses

RING_SLOT_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Band:
    """Neighbouring frames that fit in a ring slot. They are stored from `start` to `stop`."""

    first_frame: int
    frame_count: int
    start: int
    stop: int
    layers_done: int | None  # If the band ends a group of layers, this many are then complete.


@dataclass(frozen=True, slots=True)
class Plan:
    """How the kernels copy one layout's blocks in one form."""

    layout_fields: tuple[int, ...]  # These begin the kernels' `Job`.
    factors_at: int
    frames: int
    stored_bytes: int
    crc_of_zeros: int
    bands: dict[bool, list[Band]]  # by whether the layers are awaited


class Tables:
    """The kernels' tables for one layout, end to end in `words`. It never changes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        runs = np.concatenate([_runs(part, layout.pages_per_block) for part in layout.parts])
        runs = runs[np.argsort(runs[:, 0])]
        self._run_bits = int(np.bitwise_or.reduce(runs[:, :3], axis=None))
        frames = np.arange(0, layout.block_bytes, FRAME_BYTES)
        factors = [crc_factors(layout.block_bytes, is_packed) for is_packed in (False, True)]
        tables = [runs, runs[:, 0].searchsorted(frames, "right"), *factors]
        self._offsets = [0, *itertools.accumulate(each.nbytes for each in tables[:-1])]
        self.words = np.concatenate([each.ravel().view(np.uint32) for each in tables])

    def plan(self, address: int, is_packed: bool) -> Plan:
        """`address` is that of `words` on the GPU."""
        runs_at, first_runs_at, *factors_at = (address + each for each in self._offsets)
        block_bytes = self._layout.block_bytes
        stored_bytes = packing.stored_bytes(block_bytes, is_packed)
        return Plan(
            (runs_at, first_runs_at, self._run_bits, block_bytes),
            factors_at[is_packed],
            packing.frames_in(block_bytes),
            stored_bytes,
            crc_of_zeros(stored_bytes),
            {by_layer: _bands(self._layout, is_packed, by_layer) for by_layer in (False, True)},
        )


def _runs(part: Part, pages_per_block: int) -> Addresses:
    """Return a row for each of the part's runs, with the fields of the kernels' `Run`."""
    offsets = np.zeros(1, np.int64)
    for count, stride in zip(part.shape, part.strides, strict=True):
        offsets = (offsets[:, None] + np.arange(count) * stride).ravel()
    page, run = np.meshgrid(np.arange(pages_per_block), np.arange(len(offsets)))
    start = part.block_offset + page * part.block_stride + run * part.run_bytes
    columns = (
        start + part.run_bytes,
        part.address + offsets[run] - start,
        np.full_like(page, part.page_stride),
        page,
    )
    return np.stack([column.ravel() for column in columns], axis=1)


def _bands(layout: Layout, is_packed: bool, by_layer: bool) -> list[Band]:
    """A group of layers is complete with the frame that has its last byte."""
    layer_starts = {part.layer: part.block_offset for part in reversed(layout.parts)}
    layers_done = {
        packing.frames_in(layer_starts.get(layers, layout.block_bytes)): layers
        for layers in layer_groups(layout.layers, by_layer=by_layer)
    }
    most, cuts = RING_SLOT_BYTES // FRAME_BYTES, [0]
    for stop in layers_done:
        cuts += [*range(cuts[-1] + most, stop, most), stop]

    def stored_at(frame: int) -> int:
        return packing.stored_bytes(min(frame * FRAME_BYTES, layout.block_bytes), is_packed)

    return [
        Band(first, stop - first, stored_at(first), stored_at(stop), layers_done.get(stop))
        for first, stop in itertools.pairwise(cuts)
    ]
