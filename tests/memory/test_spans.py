import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpucache.memory.spans import Spans

SIZE = 48


@st.composite
def pieces(draw):
    """SIZE bytes as (offset, size) pieces that do not overlap: some empty, some adjacent."""
    cuts = sorted([0, SIZE, *draw(st.lists(st.integers(0, SIZE), max_size=6))])
    gaps = itertools.accumulate(draw(st.integers(0, 1)) for _ in cuts)
    laid = [(a + gap, b - a) for (a, b), gap in zip(itertools.pairwise(cuts), gaps, strict=False)]
    return draw(st.permutations(laid))


def spans_of(memory, laid):
    offsets, sizes = np.array(laid, np.int64).T
    return Spans.of(memory.ctypes.data + offsets, sizes)


def offsets_of(laid):
    return [at for offset, size in laid for at in range(offset, offset + size)]


@given(pieces(), pieces(), st.sets(st.integers(0, SIZE), min_size=2, max_size=2).map(sorted))
def test_a_copy_between_windows_moves_those_bytes_and_no_others(sources, targets, window):
    source, target = np.arange(1, 2 * SIZE, dtype=np.uint8), np.zeros(2 * SIZE, np.uint8)
    expected = target.copy()
    expected[offsets_of(targets)[slice(*window)]] = source[offsets_of(sources)[slice(*window)]]
    spans_of(source, sources).window(*window).copy_to(spans_of(target, targets).window(*window))
    assert target.tolist() == expected.tolist()


def test_neighbours_become_one_piece_that_can_be_viewed():
    memory = np.arange(12, dtype=np.uint8)
    assert spans_of(memory, [(2, 3), (5, 4)]).view(0, 7) == bytes(range(2, 9))
    apart = spans_of(memory, [(5, 4), (2, 3)])
    assert apart.view(1, 4) == bytes([6, 7, 8])
    assert apart.view(4, 7) == bytes([2, 3, 4])
    assert apart.view(3, 5) is None


def test_a_large_copy_arrives_whole():
    source = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    target = np.zeros_like(source)
    Spans.at(source.ctypes.data, source.size).copy_to(Spans.at(target.ctypes.data, target.size))
    assert (source == target).all()


def test_no_pieces_make_an_empty_run():
    empty, copies = Spans.of(np.empty(0, np.int64), 8), []
    empty.copy_to(empty, lambda *copy: copies.append(copy))
    assert (empty.size_bytes, copies) == (0, [])
