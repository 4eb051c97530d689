"""Checks the caller's host buffers and turns them into spans, on the caller's thread."""

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpucache.client.pages import tensors
from gpucache.contract import listed
from gpucache.errors import InvalidArgument
from gpucache.memory.spans import Addresses, Spans


class Buffers:
    """The host memory of one get or put: for each block, a buffer or a sequence of pieces.

    The constructor refuses a wrong buffer before any byte moves. While this object lives, the
    buffers stay alive, and a bytearray among them cannot be resized. It never changes, so any
    thread may call `spans`.
    """

    def __init__(
        self, buffers: Iterable[Any], count: int, block_bytes: int, *, writable: bool
    ) -> None:
        each = listed("buffers", buffers)
        if len(each) != count:
            raise InvalidArgument(f"{count} keys need {count} buffers, not {len(each)}")
        self._owners: list[object] = []
        self._writable = writable
        self._blocks = [
            self._pieces(index, buffer, block_bytes) for index, buffer in enumerate(each)
        ]
        if writable:
            self._refuse_overlap()

    def spans(self, positions: Addresses) -> Spans:
        pieces = [piece for position in positions.tolist() for piece in self._blocks[position]]
        return Spans.of(*np.array(pieces, np.int64).T)

    def _pieces(self, index: int, buffer: Any, block_bytes: int) -> list[tuple[int, int]]:
        parts = buffer if isinstance(buffer, list | tuple) else (buffer,)
        pieces = [self._locate(index, part) for part in parts]
        if (size := sum(size for _, size in pieces)) != block_bytes:
            raise InvalidArgument(
                f"buffer {index} has {size} bytes, but a block of this contract has {block_bytes}"
            )
        return [piece for piece in pieces if piece[1]]

    def _locate(self, index: int, part: Any) -> tuple[int, int]:
        owner, address, size, writable = _memory_of(part, f"buffer {index}")
        if self._writable and not writable:
            raise InvalidArgument(f"buffer {index} is read-only; pass a bytearray or an array")
        self._owners.append(owner)
        return address, size

    def _refuse_overlap(self) -> None:
        """Without this check, `[bytearray(n)] * count` would show one block under every key."""
        pieces = sorted((*piece, i) for i, block in enumerate(self._blocks) for piece in block)
        for (address, size, one), (following, _, other) in itertools.pairwise(pieces):
            if address + size > following:
                raise InvalidArgument(
                    f"buffers {one} and {other} overlap; give each block memory of its own"
                )


def _memory_of(part: Any, name: str) -> tuple[object, int, int, bool]:
    """Return what keeps `part` alive, its address, its size, and whether it may be written."""
    try:
        view = memoryview(part)
    except (TypeError, ValueError, BufferError):
        tensor = tensors.describe(part, name)
        if tensor.gpu is not None:
            raise InvalidArgument(f"{name} is on a GPU; use register() for pages") from None
        if tensor.contiguous:
            return tensor.owner, tensor.address, tensor.size_bytes, tensor.writable
    else:
        # The text between two colons is a field's name, where an "O" means nothing.
        if "O" in "".join(view.format.split(":")[::2]):
            raise InvalidArgument(f"{name} holds Python objects; pass bytes or numbers")
        # ctypes finds an address far quicker than NumPy, but takes only writable buffers.
        if view.c_contiguous and view.nbytes and not view.readonly:
            first = ctypes.c_char.from_buffer(view)
            return first, ctypes.addressof(first), view.nbytes, True
        if view.c_contiguous:
            array = np.frombuffer(view, np.uint8)
            return array, array.ctypes.data, array.size, not view.readonly
    raise InvalidArgument(f"{name} is not contiguous; pass its pieces")
