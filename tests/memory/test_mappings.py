import ctypes
import os
import re
from pathlib import Path

import pytest

from gpucache.memory.mappings import HostMapping, create_host

MIB = 1 << 20


def maps():
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    return [(*(int(each, 16) for each in span.split("-")), access) for span, access, *_ in lines]


def access_at(address):
    return next((access for start, stop, access in maps() if start <= address < stop), None)


@pytest.mark.parametrize("size_bytes", [64 << 10, 2 * MIB, 5 * MIB])
def test_a_segment_is_zeroed_shared_and_followed_by_a_guard(size_bytes):
    fd, own = create_host(size_bytes, None)
    other = HostMapping(fd, size_bytes)
    assert os.fstat(fd).st_blocks * 512 == size_bytes
    os.close(fd)
    assert ctypes.string_at(other.address, size_bytes) == bytes(size_bytes)
    ctypes.memset(own.address + size_bytes - 1, 7, 1)
    assert ctypes.string_at(other.address + size_bytes - 1, 1) == b"\7"
    for each in (own, other):
        assert access_at(each.address + size_bytes) == "---p"
        each.close()
        assert access_at(each.address) != "rw-s"


def test_a_segment_has_huge_pages_wherever_the_kernel_gives_them():
    def huge_kib():
        found = re.search(r"ShmemPmdMapped:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())
        return int(found[1]) if found else 0

    before = huge_kib()
    fd, mapping = create_host(4 * MIB, None)
    os.close(fd)
    try:
        assert mapping.address % (2 * MIB) == 0
        gained = huge_kib() - before
        madvise = ctypes.CDLL(None).madvise
        if not gained and madvise(ctypes.c_void_p(mapping.address), ctypes.c_size_t(4 * MIB), 25):
            pytest.skip("this kernel refuses MADV_COLLAPSE, or has no huge page free")
        assert gained
    finally:
        mapping.close()
