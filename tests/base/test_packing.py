"""The packed form, against a slow reading of its specification in docs/protocol.md."""

import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucache.base import packing
from tests.base.values import odd_values
from tests.support.manual import text_of


def by_the_specification(block):
    size_bytes, block, frames = len(block), block + bytes(-len(block) % 8192), []
    for start in range(0, len(block), 8192):
        values = struct.unpack_from("<4096H", block, start)
        codes, largest, escapes = [0] * 4096, [], []
        for column in range(32):
            own = [256 * row + 8 * column + cell for row in range(16) for cell in range(8)]
            largest.append(max(values[at] >> 7 & 255 for at in own))
            for at in own:
                exponent = values[at] >> 7 & 255
                codes[at] = min(largest[-1] - exponent, 15) * (start + 2 * at < size_bytes)
                escapes += [exponent] * (codes[at] == 15)
        if len(escapes) > 64:
            return None
        frames.append(bytes((each & 127) << 1 | each >> 15 for each in values))
        frames.append(bytes(codes[at] | codes[at + 2048] << 4 for at in range(2048)))
        frames.append(bytes(largest) + bytes(escapes).ljust(64, b"\0"))
    return b"".join(frames)


def pack(block):
    packed = np.full(packing.packed_bytes(len(block)), 0xEE, np.uint8)
    return packed.tobytes() if packing.pack(np.frombuffer(block, np.uint8), packed) else None


def unpack(packed, size_bytes):
    memory = np.full(size_bytes + 2, 0xEE, np.uint8)
    packing.unpack(np.frombuffer(packed, np.uint8), memory[1:-1])
    assert (memory[0], memory[-1]) == (0xEE, 0xEE)
    return memory[1:-1].tobytes()


@settings(max_examples=120)
@given(st.sampled_from([1, 8191, 8192, 8194, 3 * 8192]).flatmap(odd_values))
def test_any_bytes_come_back_exactly_or_do_not_fit(block):
    packed = pack(block)
    assert packed == by_the_specification(block)
    if packed is not None:
        assert unpack(packed, len(block)) == block


@pytest.mark.parametrize(("escapes", "fits"), [(64, True), (65, False)])
@pytest.mark.parametrize("frame", [0, 32, 69])
def test_one_frame_with_too_many_escapes_makes_the_block_overflow(escapes, fits, frame):
    values = np.full((70, 4096), 0x3F80, "<u2")
    values[frame, np.arange(escapes) * 41] = np.arange(1, escapes + 1) << 7
    block = values.tobytes()
    assert packing.count_escapes(values.ravel().view(np.uint8))[frame] == escapes
    assert (pack(block) is not None) == fits
    assert not fits or unpack(pack(block), len(block)) == block


def test_padding_takes_no_escapes():
    block = np.full(70_272 * 8, 0x3F80, "<u2").tobytes()  # 16 tokens of DeepSeek-V3
    assert unpack(pack(block), len(block)) == block


@pytest.mark.parametrize("fill", [None, 0xFF, 0])
def test_damaged_bytes_unpack_within_the_block(fill):
    size = packing.packed_bytes(size_bytes := 40 * 8192 + 5)
    damaged = np.random.default_rng(0).bytes(size) if fill is None else bytes([fill]) * size
    assert len(unpack(damaged, size_bytes)) == size_bytes


def test_the_manual_s_test_vector():
    values = [0x3F00 + 37 * at % 512 + at % 2 * 0x8000 for at in range(4096)]
    values[::100] = [at << 7 for at in range(41)]
    digest = hashlib.sha256(pack(struct.pack("<4096H", *values))).hexdigest()
    assert digest in text_of("docs/protocol.md")


def test_only_blocks_that_gain_are_packed():
    sizes = [4096, 6240, 6241, 8192, 8194, 12480, 12481, 2 << 20]
    assert [each for each in sizes if packing.shrinks(each)] == [6241, 8192, 12481, 2 << 20]
