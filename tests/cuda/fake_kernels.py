"""What the kernels of copy_frames.cu do with a job, in NumPy, for the fake driver."""

import ctypes
from collections import namedtuple

import crc32c
import numpy as np

from gpucache.base import packing
from gpucache.cuda.crc_factors import shifted
from gpucache.memory.spans import array_at

Job = namedtuple(
    "Job",
    "runs first_runs run_bits block_bytes factors first_frame frame_count block_count "
    "block_addresses first_block block_pitch page_ids pages_per_block sums results",
)
OVERFLOWED = 1 << 31


def launch(kernel, pointers):
    """Reads the arguments now, as the driver does, and returns the work."""
    job = Job(*_words(int(_words(pointers, 1)[0]), len(Job._fields)).tolist())
    return lambda: _run(job, kernel.startswith(b"scatter"), kernel.endswith(b"packed"))


def _words(address, count):
    return array_at(address, 8 * count).view(np.int64)


def _run(job, to_pages, is_packed):
    start = job.first_frame * packing.FRAME_BYTES
    stop = min(start + job.frame_count * packing.FRAME_BYTES, job.block_bytes)
    first, end, whole = (packing.stored_bytes(n, is_packed) for n in (start, stop, job.block_bytes))
    pieces, unpacked = list(_pieces(job, start, stop)), np.empty(stop - start, np.uint8)
    page_ids = _words(job.page_ids, job.block_count * job.pages_per_block)
    for b, ids in enumerate(page_ids.reshape(job.block_count, -1).tolist()):
        block = job.first_block + b * job.block_pitch
        if job.block_addresses:
            block = int(_words(job.block_addresses + 8 * b, 1)[0])
        stored = array_at(block + first, end - first)
        raw_at, fits = (unpacked if is_packed else stored).ctypes.data, True
        if to_pages and is_packed:
            packing.unpack(stored, unpacked)
        for offset, size, address, stride, index in pieces:
            ends = (address + ids[index] * stride, raw_at + offset)
            ctypes.memmove(*(ends if to_pages else ends[::-1]), size)
        if is_packed and not to_pages:
            fits = packing.pack(unpacked, stored)
        if job.results:
            crc = crc32c.crc32c(stored, 0xFFFFFFFF) ^ 0xFFFFFFFF if job.factors else 0
            _report(job, b, shifted(crc, whole - end), fits)


def _pieces(job, start, stop):
    at, run = start, job.runs + 32 * int(_words(job.first_runs + 8 * job.first_frame, 1)[0])
    while at < stop:
        end, address, stride, index = _words(run, 4).tolist()
        assert at < end and not (end | address | stride) & ~job.run_bits
        yield at - start, min(end, stop) - at, address + at, stride, index
        at, run = end, run + 32


def _report(job, block, crc, fits):
    total = _words(job.sums + 8 * block, 1).view(np.uint32)
    frames = (int(total[1]) + job.frame_count) | OVERFLOWED * (not fits)
    total[:] = int(total[0]) ^ crc, frames
    if frames % OVERFLOWED == packing.frames_in(job.block_bytes):
        _words(job.results + 8 * block, 1).view(np.uint32)[:] = total
