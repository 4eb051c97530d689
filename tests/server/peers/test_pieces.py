import pytest

from gpucache.server.peers.pieces import PieceSizer

MIB = 1 << 20


def settled_mib(sizer, granted_mib, mib_per_s, lease_s):
    for _ in range(20):
        size_mib = sizer.blocks(granted_mib, MIB)
        sizer.note(size_mib * MIB, size_mib / mib_per_s, lease_s)
    return min(size_mib, sizer.blocks(granted_mib, MIB))


@pytest.mark.parametrize(
    ("granted_mib", "mib_per_s", "lease_s", "piece_mib"),
    [
        (8192, 50_000, 10, 1024),
        (4096, 2000, 10, 1024),
        (2048, 50_000, 10, 512),
        (512, 50_000, 10, 256),
        (4096, 128, 10, 128),
        (4096, 128, 1, 32),
    ],
)
def test_a_piece_by_rdma_is_as_large_as_its_reader_and_its_lease_allow(
    granted_mib, mib_per_s, lease_s, piece_mib
):
    assert settled_mib(PieceSizer.for_rdma(), granted_mib, mib_per_s, lease_s) == piece_mib


@pytest.mark.parametrize(("mib_per_s", "piece_mib"), [(5000, 128), (16, 4), (0.1, 1)])
def test_a_piece_by_lanes_takes_at_most_a_quarter_of_a_second(mib_per_s, piece_mib):
    assert settled_mib(PieceSizer.for_lanes(), 4096, mib_per_s, 10) == piece_mib
