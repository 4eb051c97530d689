"""The caller's host buffers, checked and turned into spans. The caller's thread."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpucache.client import tensors
from gpucache.contract import listed
from gpucache.errors import InvalidArgument
from gpucache.memory.spans import Addresses, Spans


class Buffers:
    """One buffer a block, each whole or a sequence of pieces. Keeps them alive and unresizable."""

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
        try:
            array = np.frombuffer(part, np.uint8)
        except (TypeError, ValueError, BufferError):
            tensor = tensors.describe(part, f"buffer {index}")
            if tensor.gpu is not None:
                raise InvalidArgument(
                    f"buffer {index} is on a GPU; use register() for pages"
                ) from None
            if not tensor.contiguous:
                raise InvalidArgument(
                    f"buffer {index} is not contiguous; pass its pieces"
                ) from None
            owner, address, size, writable = (
                tensor.owner,
                tensor.address,
                tensor.size_bytes,
                tensor.writable,
            )
        else:
            owner, address, size, writable = (
                array,
                array.ctypes.data,
                array.size,
                array.flags.writeable,
            )
        if self._writable and not writable:
            raise InvalidArgument(f"buffer {index} is read-only; pass a bytearray or an array")
        self._owners.append(owner)
        return address, size
