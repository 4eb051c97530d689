"""Unpacks a pin's blocks for a client that cannot. Worker threads."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.base import packing
from gpucache.memory.spans import Spans

_STEP_FRAMES = 32


class Unpacker:
    """Some blocks of either form as one run of raw bytes, any part of which can be read.

    It never changes, so any thread may call it while the blocks are held. The addresses of `raw`
    are only offsets in that run, and mean something to `gather` alone.
    """

    def __init__(
        self,
        stored: Spans,
        is_packed: NDArray[np.bool_],
        raw_bytes: int,
        copy: Callable[[Spans, Spans], None],
    ) -> None:
        self.raw = Spans.at(0, len(is_packed) * raw_bytes)
        sizes = np.where(is_packed, packing.packed_bytes(raw_bytes), raw_bytes)
        self._starts: list[int] = (sizes.cumsum() - sizes).tolist()
        self._stored, self._is_packed, self._raw_bytes = stored, is_packed, raw_bytes
        self._copy = copy

    def gather(self, part: Spans, target: Spans) -> None:
        """Copy a window of `raw` to host memory."""
        done = 0
        while done < part.size_bytes:
            block, start = divmod(int(part.addresses[0]) + done, self._raw_bytes)
            size = min(part.size_bytes - done, self._raw_bytes - start)
            if self._is_packed[block]:
                raw = self._unpacked(self._starts[block], start, size)
                size = len(raw)
                Spans.of_array(raw).copy_to(target.window(done, done + size))
            else:
                at = self._starts[block] + start
                self._copy(self._stored.window(at, at + size), target.window(done, done + size))
            done += size

    def _unpacked(self, block_at: int, start: int, most_bytes: int) -> NDArray[np.uint8]:
        """A step's worth of one block's raw bytes from `start` on."""
        first, skipped = divmod(start, packing.FRAME_BYTES)
        frames = min(_STEP_FRAMES, -(-(skipped + most_bytes) // packing.FRAME_BYTES))
        packed = np.empty(frames * packing.PACKED_FRAME_BYTES, np.uint8)
        at = block_at + first * packing.PACKED_FRAME_BYTES
        self._copy(self._stored.window(at, at + len(packed)), Spans.of_array(packed))
        packing.unpack(packed, raw := np.empty(frames * packing.FRAME_BYTES, np.uint8))
        return raw[skipped:][:most_bytes]
