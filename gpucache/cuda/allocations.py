"""Makes, imports and maps all of this process's GPU memory, and keeps a table of it.

The memory comes from CUDA's virtual memory management (VMM), where addresses and the physical
backing behind them are separate. The table knows enough to free an allocation's backing, and to put
new backing at the same addresses with the same access.
"""

import bisect
import contextlib
import ctypes
import functools
import logging
import os
import secrets
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag, StrEnum
from typing import Any

from gpucache.cuda.driver import CudaError, checked
from gpucache.errors import InvalidArgument, Unavailable

_HANDLE_TYPES_OFFSET = 4  # This is the offset of `requestedHandleTypes` in CUmemAllocationProp.
_log = logging.getLogger("gpucache")


class HandleType(IntFlag):
    """How an allocation may leave its process. The values are the driver's."""

    NONE = 0
    POSIX_FD = 1
    FABRIC = 8


class Access(IntEnum):
    """What a GPU may do with a mapping. The values are the driver's."""

    NONE = 0
    READ = 1
    READ_WRITE = 3


class Origin(StrEnum):
    """Where an allocation came from, which decides whether a suspend can restore it."""

    PRIVATE = "private"
    CREATED = "created"  # This process made it, and may share it by ticket.
    IMPORTED = "imported"  # It came from a creator that can give it again.
    RAW = "raw"  # It came from a bare FD, which nobody can give again.
    UNTRACKED = "untracked"  # Its handle type lets it be shared without our knowledge.


@dataclass(slots=True, eq=False)
class Allocation:
    """One piece of physical GPU memory and its mappings. Only the Tracker changes it."""

    id: bytes
    origin: Origin
    ordinal: int
    size_bytes: int
    handle: Any  # This is None while the allocation is vacated.
    ranges: list["Range"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Range:
    """One mapping of a whole allocation. Its addresses stay reserved while it is not `backed`."""

    address: int
    allocation: Allocation
    access: dict[int, Access]  # The key is a GPU's ordinal.
    backed: bool = False

    @property
    def stop(self) -> int:
        return self.address + self.allocation.size_bytes


@functools.cache
def tracker_for(cu: Any) -> "Tracker":
    tracker = Tracker(cu)
    os.register_at_fork(after_in_child=tracker.forget_all)
    return tracker


class Tracker:
    """The table of this process's GPU memory, and the driver calls that change it.

    Any thread may call, inside a device's `current()` if the call changes anything. `create`,
    `import_fd` and `map_again` each map one new range, and leave nothing behind if they fail. An
    allocation lives until its last range is unmapped.

    A failed unmap, release or change of access may have half succeeded. After one, `allocations`
    raises and `blockers` reports it, until a later unmapping of that range succeeds. A failed
    release is reported for the rest of the process's life.
    """

    def __init__(self, cu: Any) -> None:
        self._cu = cu
        self._fd_type = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._granules: dict[int, int] = {}
        self.forget_all()

    def forget_all(self) -> None:
        """Empty the table. A forked child does, since it has none of its parent's GPU memory."""
        self._lock = threading.RLock()  # A finalizer may free memory in the middle of a call.
        self._by_id: dict[bytes, Allocation] = {}
        self._ranges: dict[int, Range] = {}
        self._starts: list[int] = []  # These are the ranges' addresses, sorted.
        self._failed: dict[Range | Allocation, str] = {}  # Each value is the driver's error.
        self._saw_untracked = False

    def granule_bytes(self, ordinal: int) -> int:
        if ordinal not in self._granules:
            cu, kind = self._cu, self._properties(ordinal, HandleType.POSIX_FD)
            least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self._granules[ordinal] = int(checked(cu.cuMemGetAllocationGranularity, kind, least))
        return self._granules[ordinal]

    # Mapping and unmapping

    def create(self, ordinal: int, size_bytes: int, handle_types: int) -> Range:
        """Allocate and map memory, rounded up to whole granules. It is not zeroed."""
        size_bytes += -size_bytes % self.granule_bytes(ordinal)
        origins: dict[int, Origin] = {0: Origin.PRIVATE, HandleType.POSIX_FD: Origin.CREATED}
        origin = origins.get(handle_types, Origin.UNTRACKED)
        with self._lock:
            handle = self._create(ordinal, size_bytes, handle_types)
            if origin is Origin.UNTRACKED and not self._saw_untracked:
                self._saw_untracked = True
                _log.warning(
                    "GPU memory with handle types %#x is not tracked, so this process can no "
                    "longer be suspended",
                    handle_types,
                )
            new = Allocation(secrets.token_bytes(16), origin, ordinal, size_bytes, handle)
            return self._place(new, ordinal)

    def import_fd(self, ordinal: int, size_bytes: int, fd: int, creators_id: bytes | None) -> Range:
        """Map another process's memory. Without the creator's id for it, its origin is `RAW`."""
        with self._lock:
            known = self._by_id.get(creators_id or b"")
            if known is not None and known.size_bytes != size_bytes:
                raise InvalidArgument(
                    f"this GPU memory has {known.size_bytes} bytes, and cannot be mapped in part"
                )
            # If an unmap failed, our handle may be to backing that the creator has since replaced.
            if known and known.handle is not None and self._failed.keys().isdisjoint(known.ranges):
                return self._place(known, ordinal)
            origin = Origin.IMPORTED if creators_id else Origin.RAW
            name = creators_id if creators_id and not known else secrets.token_bytes(16)
            new = Allocation(name, origin, ordinal, size_bytes, self._import(fd))
            return self._place(new, ordinal)

    def map_again(self, allocation: Allocation, ordinal: int) -> Range:
        with self._lock:
            if allocation.handle is None:
                raise InvalidArgument("this GPU memory is suspended or closed")
            return self._place(allocation, ordinal)

    def export(self, allocation: Allocation) -> int:
        """Return a new FD, which keeps the memory alive until it is closed."""
        with self._lock:
            export = self._cu.cuMemExportToShareableHandle
            return int(checked(export, allocation.handle, self._fd_type, 0))

    def unmap(self, address: int, size_bytes: int | None = None) -> None:
        with self._lock:
            mapped = self.whole(address, size_bytes)
            allocation = mapped.allocation
            self._unback(mapped)
            del self._ranges[address]
            self._starts.remove(address)
            allocation.ranges.remove(mapped)
            self._cu.cuMemAddressFree(address, self._reserved_bytes(allocation))
            if not allocation.ranges:
                del self._by_id[allocation.id]
                self._release(allocation)

    def grant(self, address: int, size_bytes: int, grants: Iterable[tuple[int, Access]]) -> None:
        """Set some GPUs' access to a range. The others keep what they had."""
        wanted: dict[int, Access] = {}
        for ordinal, access in grants:
            if wanted.setdefault(ordinal, access) != access:
                raise InvalidArgument(f"GPU {ordinal} is given two kinds of access at once")
        with self._lock:
            mapped = self.whole(address, size_bytes)
            if not mapped.backed:
                raise InvalidArgument("this GPU memory is suspended; resume it first")
            with self._noting_failure(mapped):
                self._set_access(mapped, wanted)
            mapped.access = {gpu: how for gpu, how in (mapped.access | wanted).items() if how}

    # Suspending

    def vacate(self, allocation: Allocation) -> None:
        """Free the backing and keep the addresses. Nothing may be touching the memory."""
        with self._lock:
            for mapped in allocation.ranges:
                self._unback(mapped)
            self._release(allocation)

    def refill(self, allocation: Allocation, fd: int | None = None) -> None:
        """Undo as much of `vacate` as was done: with new memory, or with the creator's `fd`."""
        with self._lock:
            if allocation.handle is None and fd is not None:
                allocation.handle = self._import(fd)
            elif allocation.handle is None:
                types = {Origin.PRIVATE: HandleType.NONE, Origin.CREATED: HandleType.POSIX_FD}
                allocation.handle = self._create(
                    allocation.ordinal, allocation.size_bytes, types[allocation.origin]
                )
            for mapped in allocation.ranges:
                self._back(mapped)

    # Queries

    def range_at(self, address: int) -> Range | None:
        with self._lock:
            before = bisect.bisect_right(self._starts, address)
            mapped = self._ranges[self._starts[before - 1]] if before else None
            return mapped if mapped and address < mapped.stop else None

    def allocations(self) -> list[Allocation]:
        """Return them all, or raise `Unavailable` if the table may be wrong."""
        with self._lock:
            if failure := next(iter(self._failed.values()), None):
                raise Unavailable(
                    f"the state of this process's GPU memory is unknown since {failure}; restart it"
                )
            return list(self._by_id.values())

    def blockers(self) -> list[str]:
        """Return the reasons, if any, why a suspend could not restore this process's memory."""
        try:
            raw = sum(each.origin is Origin.RAW for each in self.allocations())
        except Unavailable as unknown:
            return [str(unknown)]
        found = [f"{raw} import(s) of a raw FD are open; close them, or use tickets"] if raw else []
        if self._saw_untracked:
            found.append("GPU memory was made with a handle type other than POSIX_FD alone")
        return found

    def whole(self, address: int, size_bytes: int | None = None) -> Range:
        """Return the range that begins at `address`, and refuse a part of one."""
        mapped = self.range_at(address)
        if mapped is None:
            raise InvalidArgument(f"no tracked GPU memory is at {address:#x}")
        if address != mapped.address or size_bytes not in (None, mapped.allocation.size_bytes):
            raise InvalidArgument(
                f"the mapping from {mapped.address:#x} to {mapped.stop:#x} changes only as a whole"
            )
        return mapped

    # Driver calls

    def _place(self, allocation: Allocation, ordinal: int) -> Range:
        try:
            reserve = self._cu.cuMemAddressReserve
            address = int(checked(reserve, self._reserved_bytes(allocation), 0, 0, 0))
        except CudaError:
            if not allocation.ranges:
                self._release(allocation)
            raise
        mapped = Range(address, allocation, {ordinal: Access.READ_WRITE})
        self._by_id[allocation.id], self._ranges[address] = allocation, mapped
        bisect.insort(self._starts, address)
        allocation.ranges.append(mapped)
        try:
            self._back(mapped)
        except CudaError:
            self.unmap(address)
            raise
        return mapped

    def _reserved_bytes(self, allocation: Allocation) -> int:
        """An unmapped granule follows each range, so that no two ranges are adjacent."""
        return allocation.size_bytes + self.granule_bytes(allocation.ordinal)

    def _back(self, mapped: Range) -> None:
        if not mapped.backed:
            allocation = mapped.allocation
            map_ = self._cu.cuMemMap
            checked(map_, mapped.address, allocation.size_bytes, 0, allocation.handle, 0)
            mapped.backed = True
            with self._noting_failure(mapped):
                self._set_access(mapped, mapped.access)

    def _unback(self, mapped: Range) -> None:
        if mapped.backed:
            with self._noting_failure(mapped):
                checked(self._cu.cuMemUnmap, mapped.address, mapped.allocation.size_bytes)
            mapped.backed = False
            self._failed.pop(mapped, None)

    def _release(self, allocation: Allocation) -> None:
        handle, allocation.handle = allocation.handle, None
        if handle is not None:
            with self._noting_failure(allocation):
                checked(self._cu.cuMemRelease, handle)

    @contextlib.contextmanager
    def _noting_failure(self, subject: Range | Allocation) -> Iterator[None]:
        """Surround a driver call that may half succeed, and remember its failure."""
        try:
            yield
        except CudaError as error:
            self._failed[subject] = str(error)
            raise

    def _create(self, ordinal: int, size_bytes: int, handle_types: int) -> Any:
        cu, properties = self._cu, self._properties(ordinal, handle_types)
        if handle_types:  # Otherwise no RDMA card could register a segment.
            known = cu.CUdevice_attribute
            which = known.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
            is_offered = checked(cu.cuDeviceGetAttribute, which, checked(cu.cuDeviceGet, ordinal))
            properties.allocFlags.gpuDirectRDMACapable = bool(is_offered)
        return checked(cu.cuMemCreate, size_bytes, properties, 0)

    def _import(self, fd: int) -> Any:
        return checked(self._cu.cuMemImportFromShareableHandle, fd, self._fd_type)

    def _set_access(self, mapped: Range, grants: dict[int, Access]) -> None:
        cu, described = self._cu, []
        for ordinal, access in grants.items():
            described.append(each := cu.CUmemAccessDesc())
            each.flags = cu.CUmemAccess_flags(access)
            self._locate(each.location, ordinal)
        if described:
            size_bytes = mapped.allocation.size_bytes
            checked(cu.cuMemSetAccess, mapped.address, size_bytes, described, len(described))

    def _properties(self, ordinal: int, handle_types: int) -> Any:
        properties = self._cu.CUmemAllocationProp()
        properties.type = self._cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        # The field is written directly, because the bindings' enum cannot hold a combination.
        ctypes.c_int.from_address(properties.getPtr() + _HANDLE_TYPES_OFFSET).value = handle_types
        self._locate(properties.location, ordinal)
        return properties

    def _locate(self, location: Any, ordinal: int) -> None:
        location.type = self._cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = ordinal
