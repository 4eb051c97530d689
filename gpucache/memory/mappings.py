"""A segment's memory as one process maps it: a memfd, or a CUDA VMM allocation.

These calls are slow, so the server never makes them on its trio thread. No two mappings are
adjacent. A copy that is merged from neighbouring slots therefore never spans two mappings, which
CUDA would refuse.
"""

import contextlib
import ctypes
import mmap
import os
import threading

from gpucache.base import linux
from gpucache.cuda.allocations import HandleType, Range
from gpucache.cuda.device import Device

_SEALS = linux.SEAL_SHRINK | linux.SEAL_GROW | linux.SEAL_SEAL
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 14, 23, 25
_MAP_FIXED, _PROT_NONE = 0x10, 0
_HUGE_PAGE_BYTES = 2 << 20
_libc = ctypes.CDLL(None, use_errno=True)
_pointer, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Python's own mmap keeps an FD for each mapping, and cannot leave a guard page.
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [_pointer, _size, _int, _int, _int, ctypes.c_long]
_libc.madvise.argtypes = [_pointer, _size, _int]
_libc.munmap.argtypes = _libc.mlock.argtypes = [_pointer, _size]


class HostMapping:
    """Host memory that is mapped here, with a guard page after it. A forked child does not get it.

    Any thread may pin or unpin it. Its owner closes it once, when nothing touches it any more. A
    constructor that fails leaves nothing mapped, and `close` unmaps even if unpinning fails.
    """

    def __init__(self, fd: int | None, size_bytes: int) -> None:
        """Map a segment's memfd, which the caller still owns, or with None, anonymous memory."""
        # Without the seals, another holder of the FD could crash this process with SIGBUS.
        if fd is not None and (
            not linux.is_sealed(fd, _SEALS) or os.fstat(fd).st_size < size_bytes
        ):
            raise OSError("the segment is not a sealed memfd of the stated size")
        self.size_bytes = size_bytes
        self._is_shared = fd is not None
        # Huge pages need an aligned address. What the mapping leaves of the reservation guards it.
        reserved_bytes = size_bytes + _HUGE_PAGE_BYTES + mmap.PAGESIZE
        start = _mmap(0, reserved_bytes, _PROT_NONE, _ANONYMOUS, -1)
        self._reservation = start, reserved_bytes
        self.address = start + -start % _HUGE_PAGE_BYTES
        flags, source = (_ANONYMOUS, -1) if fd is None else (mmap.MAP_SHARED, fd)
        try:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            _mmap(self.address, size_bytes, access, flags | _MAP_FIXED, source)
        except OSError:
            _libc.munmap(*self._reservation)
            raise
        # A forked child would be an importer that the server does not know of.
        _libc.madvise(*self._reservation, mmap.MADV_DONTFORK)
        _libc.madvise(self.address, size_bytes, _MADV_HUGEPAGE)
        self._registered_with: Device | None = None
        self._lock = threading.Lock()

    def prefault(self) -> None:
        """Fault the pages in, and keep them out of swap where the limits allow."""
        if self._is_shared:
            self._make_pages_huge()
        if not self.populate():
            ctypes.memset(self.address, 0, self.size_bytes)
        _libc.mlock(self.address, self.size_bytes)

    def populate(self) -> bool:
        """Fault the pages in without changing them, and return whether this kernel can."""
        return not _libc.madvise(self.address, self.size_bytes, _MADV_POPULATE_WRITE)

    def vacate(self) -> None:
        """Let go of the memory, and keep its addresses, which then fault."""
        _mmap(self.address, self.size_bytes, _PROT_NONE, _ANONYMOUS | _MAP_FIXED, -1)

    def pin_for(self, device: Device) -> None:
        """Pin the memory for DMA. The first call does so for all of this process's GPUs."""
        with self._lock:
            if self._registered_with is None:
                with device.current():
                    device.register(self.address, self.size_bytes)
                self._registered_with = device

    def unpin(self) -> None:
        """Undo `pin_for`, so that `close` needs no driver call."""
        with self._lock:
            if (device := self._registered_with) is not None:
                with device.current():
                    device.unregister(self.address)
                self._registered_with = None

    def close(self) -> None:
        try:
            self.unpin()
        finally:
            _libc.munmap(*self._reservation)

    def _make_pages_huge(self) -> None:
        """Most systems give a memfd huge pages only on MADV_COLLAPSE, which needs Linux 6.1."""
        for offset in range(0, self.size_bytes, _HUGE_PAGE_BYTES):
            ctypes.memset(self.address + offset, 0, 1)  # The kernel skips a range with no page yet.
        _libc.madvise(self.address, self.size_bytes, _MADV_COLLAPSE)


class GpuMapping:
    """One of the Tracker's ranges, with the device in whose context it was mapped.

    Any thread may call. Its owner closes it once, when nothing touches it any more. If `close`
    fails, the Tracker reports that its table may be wrong.
    """

    def __init__(self, mapped: Range, device: Device) -> None:
        self.address = mapped.address
        self.allocation = mapped.allocation
        self.size_bytes = mapped.allocation.size_bytes
        self.device = device

    def export(self) -> int:
        with self.device.current():
            return self.device.tracker.export(self.allocation)

    def vacate(self) -> None:
        """Let go of the memory, and keep its addresses, which then fault."""
        with self.device.current():
            self.device.vacate(self.address)

    def close(self) -> None:
        with self.device.current():
            self.device.tracker.unmap(self.address)


Mapping = HostMapping | GpuMapping


def create_host(
    size_bytes: int, device: Device | None, name: str = "gpucache"
) -> tuple[int, HostMapping]:
    """Make a host segment, pinned for `device` if there is one. Return its FD and mapping."""
    with contextlib.ExitStack() as undo:
        fd = linux.memfd(name)
        undo.callback(os.close, fd)
        os.ftruncate(fd, size_bytes)
        linux.seal(fd, _SEALS)
        mapping = HostMapping(fd, size_bytes)
        undo.callback(mapping.close)
        # Pages are charged to the cgroup that touches them first, which must be ours.
        mapping.prefault()
        if device is not None:
            mapping.pin_for(device)
        undo.pop_all()
    return fd, mapping


def create_gpu(
    size_bytes: int, device: Device, handle_types: int = HandleType.POSIX_FD
) -> GpuMapping:
    """Make GPU memory and zero it, because it may hold another tenant's bytes."""
    with contextlib.ExitStack() as undo, device.current():
        mapping = GpuMapping(
            device.tracker.create(device.ordinal, size_bytes, handle_types), device
        )
        undo.callback(mapping.close)
        device.zero(mapping.address, mapping.size_bytes)
        undo.pop_all()
    return mapping


def import_gpu(fd: int, size_bytes: int, device: Device, allocation: bytes | None) -> GpuMapping:
    """Map another process's GPU memory. The caller still owns `fd`.

    `allocation` is the creator's id for the memory. Without it, the import blocks a suspend.
    """
    with device.current():
        mapped = device.tracker.import_fd(device.ordinal, size_bytes, fd, allocation)
        return GpuMapping(mapped, device)


def _mmap(address: int, size_bytes: int, access: int, flags: int, fd: int) -> int:
    return linux.checked(_libc.mmap(address, size_bytes, access, flags, fd, 0))
