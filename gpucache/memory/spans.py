"""A run of bytes that lies in pieces, and copies between two such runs. Any thread may call."""

import bisect
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]
Copy = Callable[[int, int, int], object]  # It takes a target, a source and a size.

# Taking the GIL back can cost 5 ms in a busy engine, far more than a small copy does.
RELEASE_GIL_FROM_BYTES = 256 << 10
_WRITABLE = 0x200
_pointer, _size = ctypes.c_void_p, ctypes.c_ssize_t
_memmove_with_gil = ctypes.PYFUNCTYPE(None, _pointer, _pointer, _size)(
    ("memmove", ctypes.CDLL(None))
)
_view = ctypes.PYFUNCTYPE(ctypes.py_object, _pointer, _size, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def view_at(address: int, size_bytes: int) -> memoryview:
    view: memoryview = _view(address, size_bytes, _WRITABLE)
    return view


def array_at(address: int, size_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(view_at(address, size_bytes), np.uint8)


def host_copy(target: int, source: int, size_bytes: int) -> None:
    move = ctypes.memmove if size_bytes >= RELEASE_GIL_FROM_BYTES else _memmove_with_gil
    move(target, source, size_bytes)


@dataclass(frozen=True, slots=True)
class Spans:
    """Pieces of memory that are read or written as one run of bytes.

    They are bare addresses, so whoever makes a Spans keeps its memory alive while it is in use.
    """

    addresses: Addresses
    bounds: Addresses  # Piece i holds the run's bytes from bounds[i] to bounds[i + 1].

    @classmethod
    def of(cls, addresses: Addresses, sizes: Addresses | int) -> "Spans":
        """Make a run of these pieces, in which adjacent pieces are merged."""
        bounds = np.zeros(len(addresses) + 1, np.int64)
        bounds[1:] = sizes
        keep = np.ones(len(bounds), np.bool_)
        keep[1:-1] = addresses[1:] != addresses[:-1] + bounds[1:-1]
        return cls(addresses[keep[:-1]], bounds.cumsum()[keep])

    @classmethod
    def at(cls, address: int, size_bytes: int) -> "Spans":
        return cls(np.array([address], np.int64), np.array([0, size_bytes], np.int64))

    @classmethod
    def of_array(cls, array: NDArray[np.uint8]) -> "Spans":
        return cls.at(array.ctypes.data, array.size)

    @property
    def size_bytes(self) -> int:
        return int(self.bounds[-1])

    def window(self, start: int, stop: int) -> "Spans":
        """Return the run's bytes from `start` to `stop`, of which there must be at least one."""
        # NumPy's search is avoided because it releases the GIL, however little it has to do.
        first = bisect.bisect_right(self.bounds.data, start) - 1
        end = bisect.bisect_left(self.bounds.data, stop, first)
        addresses, bounds = self.addresses[first:end].copy(), self.bounds[first : end + 1] - start
        addresses[0] -= bounds[0]
        bounds[0], bounds[-1] = 0, stop - start
        return Spans(addresses, bounds)

    def view(self, start: int, stop: int) -> memoryview | None:
        """Return those bytes of the run as one buffer, or None if they are not in one piece."""
        bounds = self.bounds.data
        piece = bisect.bisect_right(bounds, start) - 1
        if stop > bounds[piece + 1]:
            return None
        return view_at(self.addresses.data[piece] + start - bounds[piece], stop - start)

    def copy_to(self, target: "Spans", copy: Copy = host_copy) -> None:
        assert target.size_bytes == self.size_bytes
        rooms, to, room = target.pieces(), 0, 0
        for source, left in self.pieces():
            while left:
                if not room:
                    to, room = next(rooms)
                size = min(left, room)
                copy(to, source, size)
                to, source, room, left = to + size, source + size, room - size, left - size

    def pieces(self) -> Iterator[tuple[int, int]]:
        """Return each piece's address and size."""
        sizes = self.bounds[1:] - self.bounds[:-1]
        return zip(self.addresses.tolist(), sizes.tolist(), strict=True)
