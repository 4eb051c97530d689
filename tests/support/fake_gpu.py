"""A stand-in for `gpucache.cuda.device.Device` in host memory, for machines with no GPU.

Streams are lazy: queued work runs only when something waits for it, so a missing wait shows as
wrong bytes. The tests that use it also run against the real device.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import threading
from collections import deque

import numpy as np

from gpucache.cuda.driver import CudaError


def _words(address, count):
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


class FakeDevice:
    name, uuid, ordinal, processors, granule_bytes = "fake GPU", b"f" * 16, 0, 4, 2 << 20

    def __init__(self):
        self.memory = {}
        self.registered = set()
        self.events = {}
        self.dma_bytes = 0
        self.broken = False
        self._streams = {0: deque(), 2: deque()}
        self._ids = itertools.count(16)
        self._lock = threading.RLock()

    def current(self):
        return contextlib.nullcontext()

    def free_bytes(self):
        return 1 << 30

    def allocate(self, size_bytes, fd=-1):
        memory = mmap.mmap(fd, size_bytes)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.memory[address] = memory
        return address

    def free(self, address):
        self.memory.pop(address).close()

    allocate_pinned, free_pinned = allocate, free

    def register(self, address, size_bytes):
        assert address not in self.registered
        self.registered.add(address)

    def unregister(self, address):
        self.registered.remove(address)

    def create_shared(self, size_bytes):
        assert size_bytes % self.granule_bytes == 0
        fd = os.memfd_create("fake-gpu")
        os.ftruncate(fd, size_bytes)
        return fd

    def map_shared(self, fd, size_bytes):
        return self.allocate(size_bytes, fd)

    def unmap_shared(self, address, size_bytes):
        self.free(address)

    def create_stream(self):
        self._streams[stream := next(self._ids)] = deque()
        return stream

    def destroy_stream(self, stream):
        assert not self._streams.pop(stream)

    def synchronize(self, stream):
        self._run(stream, lambda: not self._streams[stream])

    def create_event(self):
        self.events[event := next(self._ids)] = (0, [True])
        return event

    def destroy_event(self, event):
        del self.events[event]

    def record(self, event, stream):
        happened = []
        self.events[event] = (stream, happened)
        self._streams[stream].append(lambda: happened.append(True))

    def order_after(self, stream, event):
        source, happened = self.events[event]
        self._streams[stream].append(lambda: self._run(source, lambda: happened))

    def has_happened(self, event):
        stream, happened = self.events[event]
        self._run(stream, lambda: happened)
        return True

    wait_for = has_happened

    def zero(self, address, size_bytes):
        ctypes.memset(address, 0, size_bytes)

    def copy(self, target, source, size_bytes, stream):
        self._streams[stream].append(lambda: ctypes.memmove(target, source, size_bytes))

    def copy_rows(self, target, source, width, rows, stream):
        self.dma_bytes += width * rows
        for row in range(rows):
            self.copy(target[0] + row * target[1], source[0] + row * source[1], width, stream)

    def load_kernel(self):
        pass

    def launch(self, job, thread_blocks, stream):
        if self.broken:
            raise CudaError("cuLaunchKernel failed with CUDA_ERROR_LAUNCH_FAILED")
        assert thread_blocks > 0
        self._streams[stream].append(lambda: _copy_tiles(*job))

    def _run(self, stream, enough):
        with self._lock:
            while not enough():
                self._streams[stream].popleft()()


def _copy_tiles(tiles, tile_count, count, addresses, first, pitch, page_ids, per_block, to_pages):
    tiles = _words(tiles, 5 * tile_count).reshape(-1, 5).tolist()
    blocks = _words(addresses, count) if addresses else first + pitch * np.arange(count)
    pages = _words(page_ids, count * per_block).reshape(count, -1).tolist()
    for block, ids in zip(blocks.tolist(), pages, strict=True):
        for offset, size, address, stride, index in tiles:
            ends = (address + ids[index] * stride, block + offset)
            ctypes.memmove(*(ends if to_pages else ends[::-1]), size)


class OnFakeGpu:
    """A host tensor that claims to be on the GPU."""

    def __init__(self, tensor):
        self.tensor = tensor
        size = tensor.element_size()
        self.__cuda_array_interface__ = {
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": f"<u{size}",
            "data": (tensor.data_ptr(), False),
        }
