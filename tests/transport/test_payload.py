"""A payload is the same on the wire wherever it pauses, and whichever scratch it goes on with."""

import random

import numpy as np
import pytest

from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.tcp.steps import Scratch, StepSizer
from gpucache.transport.wire.records import TAG_BYTES, Seal

# Each has the bytes of a payload, a record, a step and a piece, and what may cross in one turn.
SHAPES = {
    "every byte": (300, 100, 48, 300, [1]),
    "scattered": (3000, 700, 256, 100, [0, 1, 15, 16, 17, 256, 700, 716, 2000]),
    "megabytes": (9 << 20, 4 << 20, 2 << 20, 3 << 20, [0, 7, 70_001, 2 << 20, (4 << 20) + 3]),
}


@pytest.fixture(params=[bytes(range(32)), b""], ids=["sealed", "unsealed"])
def key(request):
    return request.param


def spans_of(pieces):
    return Spans.of(np.array([each.ctypes.data for each in pieces]), pieces.shape[1])


def apart(size_bytes, piece_bytes):
    return np.zeros((size_bytes // piece_bytes, piece_bytes + 1), np.uint8)[:, :-1]


def records_of(plain, record_bytes, key):
    seal, starts = Seal(key), range(0, len(plain), record_bytes)
    return b"".join(seal.close_small(plain[at : at + record_bytes]) for at in starts)


def in_turns(payload, step_bytes, allowances, cross):
    """Gives each turn a spoilt scratch and an allowance of bytes, which pass through `cross`."""
    chance, scratch = random.Random(1), Scratch(StepSizer(step_bytes, step_bytes))

    def pump(buffers):
        nonlocal left
        while buffers and left:
            size = min(left, len(buffers[0]))
            cross(buffers[0][:size])
            left -= size
            buffers[:1] = [buffers[0][size:]] if size < len(buffers[0]) else []
        return not buffers and chance.random() < 0.8

    while not payload.is_done:
        left = chance.choice(allowances)
        scratch.plain[:] = scratch.sealed[:] = bytes(step_bytes)
        payload.advance(scratch, pump)


def reading(wire):
    def read(buffer):
        buffer[:] = wire[: len(buffer)]
        del wire[: len(buffer)]

    return read


@pytest.mark.parametrize("shape", SHAPES)
def test_a_sender_that_pauses_sends_the_same_records(key, shape):
    size, record_bytes, step_bytes, piece_bytes, allowances = SHAPES[shape]
    source, wire = apart(size, piece_bytes), bytearray()
    source[:] = np.random.default_rng(1).integers(256, size=source.shape, dtype=np.uint8)
    sender = Sender(spans_of(source), record_bytes, Seal(key), before=b"answer")
    in_turns(sender, step_bytes, allowances, wire.extend)
    assert wire == b"answer" + records_of(source.tobytes(), record_bytes, key)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_receiver_that_pauses_takes_its_records_and_no_more(key, shape):
    size, record_bytes, step_bytes, piece_bytes, allowances = SHAPES[shape]
    target, plain = apart(size, piece_bytes), random.Random(1).randbytes(size)
    wire = bytearray(records_of(plain, record_bytes, key) + b"next")
    receiver = Receiver(spans_of(target), record_bytes, Seal(key))
    in_turns(receiver, step_bytes, allowances, reading(wire))
    assert (target.tobytes(), wire) == (plain, b"next")


@pytest.mark.parametrize("allowance", [1, 1000])
@pytest.mark.parametrize("at", [0, 99, 100 + TAG_BYTES - 1])
def test_only_the_records_before_an_altered_one_count_as_checked(key, at, allowance):
    target, wire = apart(300, 300), bytearray(records_of(bytes(300), 100, key))
    wire[100 + TAG_BYTES + at] ^= 1
    receiver = Receiver(spans_of(target), 100, Seal(key))
    with pytest.raises(Fault) as raised:
        in_turns(receiver, 48, [allowance], reading(wire))
    assert (raised.value.cause, receiver.checked_bytes) == (Cause.CORRUPT, 100)
