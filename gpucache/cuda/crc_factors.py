"""The constants with which the kernel computes a block's CRC-32C in any order. Any thread.

A CRC is a remainder of polynomials, so each word of a block adds its own share: the word times x to
the power of the number of bits from its start to the block's end. A lane sums its column by
Horner's rule. It then multiplies that sum by a factor for its frame and by one for the lane, and
the block's CRC is the XOR of all these and of the CRC of as many zeros.
"""

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from gpucache.base import packing

_POLYNOMIAL, _ONE = 0x82F63B78, 1 << 31  # The highest bit stands for the lowest power.
_PERIOD = 2**31 - 1  # x to this power is 1, so negative powers exist too.
_LANES, _DIGIT_BITS = 32, 5


@functools.lru_cache(maxsize=16)
def crc_factors(block_bytes: int, is_packed: bool) -> NDArray[np.uint32]:
    """The kernel's `CrcFactors` for one form of a block."""
    frame_bytes = packing.stored_bytes(packing.FRAME_BYTES, is_packed)
    cell_bytes = 8 if is_packed else 16
    row_bytes = _LANES * cell_bytes
    # A column's last word may lie in the zeros that the kernel pads a frame with.
    last_word_at = -(-frame_bytes // row_bytes) * row_bytes - 4
    first_frame = shifted(_ONE, packing.stored_bytes(block_bytes, is_packed) - last_word_at)
    factors = [
        *_digit_tables(row_bytes - cell_bytes + 4),
        *_digit_tables(4),
        *reversed(_series(_ONE, cell_bytes, _LANES)),
        *_series(first_frame, -frame_bytes, packing.frames_in(block_bytes)),
    ]
    return np.array(factors, np.uint32)


def crc_of_zeros(size_bytes: int) -> int:
    return shifted(0xFFFFFFFF, size_bytes) ^ 0xFFFFFFFF


def shifted(remainder: int, size_bytes: int) -> int:
    """What a remainder becomes when this many zero bytes follow."""
    return _multiply(remainder, _power_of_x(8 * size_bytes % _PERIOD))


def _digit_tables(size_bytes: int) -> list[int]:
    places = range(0, 32, _DIGIT_BITS)
    return [shifted(n << at & 0xFFFFFFFF, size_bytes) for at in places for n in range(_LANES)]


def _series(first: int, step_bytes: int, count: int) -> list[int]:
    return list(itertools.accumulate([step_bytes] * (count - 1), shifted, initial=first))


@functools.lru_cache(maxsize=1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    root = _power_of_x(exponent // 2)
    return _multiply(_multiply(root, root), _ONE >> exponent % 2)


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= (a >> bit & 1) * b
        b = b >> 1 ^ (b & 1) * _POLYNOMIAL
    return product
