"""Blocks' checksums. Any thread.

A checksum is the CRC-32C of a block's stored bytes, XOR a salt that stands for its contract, key
and form. A CRC can be computed in pieces and in any order, as a GPU must. 0 means no checksum.
"""

import functools
import hashlib
from collections.abc import Callable

import crc32c
import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.memory.spans import RELEASE_GIL_FROM_BYTES, Spans, view_at

CHECKSUM = np.dtype("<u4")
Checksums = NDArray[np.uint32]  # one for each block
_KEY_WORDS = KEY_BYTES // 4
_STEP_BYTES = 1 << 20


def salts(contract: EngineBlockContract, keys: bytes, is_packed: NDArray[np.bool_]) -> Checksums:
    """It is a multiply-shift hash, so that any number of keys take a few calls."""
    factors, words = _factors(contract), np.frombuffer(keys, "<u4").reshape(-1, _KEY_WORDS)
    sums = words.astype(np.uint64) @ factors[:_KEY_WORDS]
    sums += np.where(is_packed, factors[-1], factors[-2])
    return (sums >> np.uint64(32)).astype(np.uint32)


def crcs_of(blocks: Spans, block_bytes: int, *, keeps_gil: bool = False) -> Checksums:
    """The CRC of each whole block in host memory."""
    crcs, crc, left = [], 0, block_bytes
    for piece in blocks.pieces():
        view = view_at(*piece)
        while len(view) >= left:
            crcs.append(_crc(view[:left], crc, keeps_gil=keeps_gil))
            view, crc, left = view[left:], 0, block_bytes
        if view:
            crc, left = _crc(view, crc, keeps_gil=keeps_gil), left - len(view)
    return np.array(crcs, np.uint32)


def read_crcs(blocks: Spans, sizes: list[int], copy: Callable[[Spans, Spans], None]) -> Checksums:
    """The CRC of each block in memory that only `copy` can read, such as a GPU's."""
    step, crcs, start = np.empty(_STEP_BYTES, np.uint8), [], 0
    for size in sizes:
        crc, stop = 0, start + size
        for at in range(start, stop, _STEP_BYTES):
            piece = step[: stop - at]
            copy(blocks.window(at, at + len(piece)), Spans.of_array(piece))
            crc = _crc(piece.data, crc)
        crcs.append(crc)
        start = stop
    return np.array(crcs, np.uint32)


def _crc(data: memoryview, before: int, *, keeps_gil: bool = False) -> int:
    """`before` is the CRC of the bytes that precede these."""
    return crc32c.crc32c(data, before, int(not keeps_gil and len(data) >= RELEASE_GIL_FROM_BYTES))


@functools.lru_cache(maxsize=1024)
def _factors(contract: EngineBlockContract) -> NDArray[np.uint64]:
    digest = hashlib.shake_128(b"gpucache checksum" + encode(contract)).digest(8 * (_KEY_WORDS + 2))
    return np.frombuffer(digest, "<u8")
