"""Packs bfloat16 into 12.2 bits a value with no loss, and unpacks it. Any thread.

`docs/protocol.md` specifies the format, and stored blocks have it, so it must not change. A block
is cut into frames, each of which is packed by itself. A frame is 16 rows of 32 columns of 8 values,
so that a warp of a GPU takes a row at a time and each of its threads keeps to one column. In real
KV a column is a few channels of neighbouring tokens, whose exponents are close.
"""

import numpy as np
from numpy.typing import NDArray

VERSION = 1
FRAME_BYTES = 8192
_ROWS, _COLUMNS, _CELL = 16, 32, 8
_VALUES = FRAME_BYTES // 2
MAX_ESCAPES = 64  # With this many in a frame, 21 packed blocks fit where 16 raw ones do.
_ESCAPE = 15  # Any other code is an exponent's distance below its column's largest.
_FRAME = np.dtype(
    [
        ("fractions", "u1", _VALUES),  # each value's mantissa, and then its sign
        ("codes", "u1", _VALUES // 2),  # the first half's in the low nibbles
        ("largest", "u1", _COLUMNS),
        ("escapes", "u1", MAX_ESCAPES),  # whole exponents, a column after a column
    ]
)
PACKED_FRAME_BYTES = _FRAME.itemsize
_STEP_FRAMES = 32  # The temporary arrays of a step stay in a core's cache.

Bytes = NDArray[np.uint8]


def frames_in(block_bytes: int) -> int:
    return -(-block_bytes // FRAME_BYTES)


def packed_bytes(block_bytes: int) -> int:
    return frames_in(block_bytes) * PACKED_FRAME_BYTES


def stored_bytes(block_bytes: int, is_packed: bool) -> int:
    return packed_bytes(block_bytes) if is_packed else block_bytes


def shrinks(block_bytes: int) -> bool:
    """Whether blocks of this size may be packed. A last frame is padded, so small ones grow."""
    return packed_bytes(block_bytes) < block_bytes


def pack(block: Bytes, packed: Bytes) -> bool:
    """Write all of `packed`, and return whether the block fits. If not, it holds nothing of use."""
    frames, fits = packed.view(_FRAME), True
    for first in range(0, len(frames), _STEP_FRAMES):
        raw = block[first * FRAME_BYTES :][: _STEP_FRAMES * FRAME_BYTES]
        fits &= bool(_pack_frames(raw, frames[first:][:_STEP_FRAMES]).max() <= MAX_ESCAPES)
    return fits


def count_escapes(block: Bytes) -> NDArray[np.int64]:
    """How many escapes each of the block's frames needs."""
    return _pack_frames(block, np.empty(packed_bytes(len(block)), np.uint8).view(_FRAME))


def unpack(packed: Bytes, block: Bytes) -> None:
    """Write all of `block`. Any bytes are accepted, and damaged ones only give other values."""
    frames = packed.view(_FRAME)
    for first in range(0, len(frames), _STEP_FRAMES):
        raw = block[first * FRAME_BYTES :][: _STEP_FRAMES * FRAME_BYTES]
        raw[:] = _unpack_frames(frames[first:][:_STEP_FRAMES])[: len(raw)]


def _pack_frames(raw: Bytes, frames: NDArray[np.void]) -> NDArray[np.int64]:
    count, real_values = len(frames), -(-len(raw) // 2)
    if len(raw) < count * FRAME_BYTES:
        raw = np.concatenate([raw, np.zeros(count * FRAME_BYTES - len(raw), np.uint8)])
    values = raw.view("<u2").reshape(count, _VALUES)
    np.copyto(frames["fractions"], values << 1 | values >> 15, "unsafe")
    exponents = (values >> 7).astype(np.uint8).reshape(count, _ROWS, -1)
    of_channels = exponents.max(axis=1).reshape(count, _COLUMNS, _CELL)
    frames["largest"] = largest = np.ascontiguousarray(of_channels.transpose(2, 0, 1)).max(axis=0)
    codes = (_spread(largest) - exponents).ravel()
    codes[real_values:] = 0  # Otherwise the padding would use up the escapes.
    frame, rank, at = _ranked(np.flatnonzero(codes >= _ESCAPE))
    codes[at] = _ESCAPE
    halves, has_room = codes.reshape(count, 2, -1), rank < MAX_ESCAPES
    frames["codes"] = halves[:, 0] + halves[:, 1] * np.uint8(16)
    frames["escapes"] = 0
    frames["escapes"][frame[has_room], rank[has_room]] = exponents.ravel()[at[has_room]]
    return np.bincount(frame, minlength=count)


def _unpack_frames(frames: NDArray[np.void]) -> Bytes:
    count, pairs = len(frames), frames["codes"]
    codes = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(count, _ROWS, -1)
    exponents = (_spread(frames["largest"]) - codes).ravel()
    frame, rank, at = _ranked(np.flatnonzero(codes.ravel() == _ESCAPE))
    exponents[at] = frames["escapes"][frame, np.minimum(rank, MAX_ESCAPES - 1)]
    rotated = exponents.astype("<u2").reshape(count, _VALUES) << 8 | frames["fractions"]
    values: NDArray[np.uint16] = rotated >> 1 | rotated << 15
    return values.ravel().view(np.uint8)


def _spread(largest: Bytes) -> Bytes:
    """Each column's largest exponent, for each value of a row."""
    return np.repeat(largest, _CELL, axis=1)[:, None]


def _ranked(at: NDArray[np.int64]) -> tuple[NDArray[np.int64], ...]:
    """Order escaped values as their exponents are stored. Give each one's frame, rank and place."""
    at = at[np.argsort(at // _VALUES * _COLUMNS + at // _CELL % _COLUMNS, kind="stable")]
    frame = at // _VALUES
    return frame, np.arange(len(at)) - frame.searchsorted(frame), at
