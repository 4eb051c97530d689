"""A segment's memory as one process sees it: a memfd or a CUDA VMM allocation, mapped.

These calls are slow, and never run on the trio thread. No two mappings touch, so a copy that is
merged from neighbouring slots never spans two of them, which CUDA would refuse.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import threading

from gpucache.cuda.device import Device

_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)
_pointer, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Python's own mmap keeps an FD for each mapping, and cannot leave a guard page.
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [_pointer, _size, _int, _int, _int, ctypes.c_long]
_libc.madvise.argtypes = [_pointer, _size, _int]
_libc.munmap.argtypes = _libc.mlock.argtypes = [_pointer, _size]


class HostMapping:
    def __init__(self, fd: int, size_bytes: int) -> None:
        """Map a segment's memfd. The caller still owns `fd`."""
        # Without the seals, another holder of the FD could crash this process with SIGBUS.
        if (
            fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS != _SEALS
            or os.fstat(fd).st_size < size_bytes
        ):
            raise OSError("the segment is not a sealed memfd of the stated size")
        self.size_bytes = size_bytes
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(
            None, size_bytes + mmap.PAGESIZE, access, mmap.MAP_SHARED, fd, 0
        )
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # A forked child would be an importer that the server does not know of.
        _libc.madvise(self.address, size_bytes + mmap.PAGESIZE, mmap.MADV_DONTFORK)
        _libc.madvise(self.address, size_bytes + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        self._registered_with: Device | None = None
        self._lock = threading.Lock()

    def prefault(self) -> None:
        """Fault the pages in, and keep them out of swap where the limits allow."""
        if _libc.madvise(self.address, self.size_bytes, _MADV_POPULATE_WRITE):
            ctypes.memset(self.address, 0, self.size_bytes)
        _libc.mlock(self.address, self.size_bytes)

    def reach_from(self, device: Device) -> None:
        """Pin it for DMA, once, for all of this process's GPUs."""
        with self._lock:
            if self._registered_with is None:
                with device.current():
                    device.register(self.address, self.size_bytes)
                self._registered_with = device

    def close(self) -> None:
        try:
            if self._registered_with is not None:
                with self._registered_with.current():
                    self._registered_with.unregister(self.address)
        finally:
            _libc.munmap(self.address, self.size_bytes + mmap.PAGESIZE)


class GpuMapping:
    def __init__(self, fd: int, size_bytes: int, device: Device) -> None:
        """Map a segment's VMM handle. The caller still owns `fd`."""
        self.size_bytes = size_bytes
        self.device = device
        with device.current():
            self.address = device.map_shared(fd, size_bytes)

    def close(self) -> None:
        with self.device.current():
            self.device.unmap_shared(self.address, self.size_bytes)


Mapping = HostMapping | GpuMapping


def create_host(size_bytes: int, device: Device | None) -> tuple[int, HostMapping]:
    """A new host segment's FD and mapping, pinned for `device` if there is one."""
    with contextlib.ExitStack() as undo:
        fd = os.memfd_create("gpucache", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        undo.callback(os.close, fd)
        os.ftruncate(fd, size_bytes)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
        mapping = HostMapping(fd, size_bytes)
        undo.callback(mapping.close)
        # Pages are charged to the cgroup that touches them first, which must be ours.
        mapping.prefault()
        if device is not None:
            mapping.reach_from(device)
        undo.pop_all()
    return fd, mapping


def create_gpu(size_bytes: int, device: Device) -> tuple[int, GpuMapping]:
    """A new GPU segment's FD and mapping, zeroed: it may have been another tenant's."""
    with contextlib.ExitStack() as undo, device.current():
        fd = device.create_shared(size_bytes)
        undo.callback(os.close, fd)
        mapping = GpuMapping(fd, size_bytes, device)
        undo.callback(mapping.close)
        device.zero(mapping.address, size_bytes)
        undo.pop_all()
    return fd, mapping
