"""One GPU's memory, streams, events and copies, as thin wrappers of the driver's calls.

Addresses, streams and events are plain integers.
"""

import contextlib
import functools
import threading
import uuid
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from gpucache.cuda import driver
from gpucache.cuda.allocations import HandleType, tracker_for
from gpucache.cuda.driver import CudaError, checked
from gpucache.errors import InvalidArgument, Unavailable

KERNEL_THREADS = 128
# A kernel's name says whether it copies to the pages, and whether the blocks are packed.
KERNELS = {
    (False, False): b"gather",
    (True, False): b"scatter",
    (False, True): b"gather_packed",
    (True, True): b"scatter_packed",
}
THREAD_STREAM = 2  # This is CU_STREAM_PER_THREAD, which means a different stream in each thread.

_thread = threading.local()  # Its `device` is that of the innermost `Device.current`.


def open_device(ordinal: int) -> "Device":
    return _open(driver.load(), ordinal)


@functools.cache
def _open(cu: Any, ordinal: int) -> "Device":
    try:
        return Device(cu, ordinal)
    except CudaError as error:
        raise Unavailable(f"GPU {ordinal} cannot be used: {error}") from None


def label_of(gpu_uuid: bytes) -> str:
    """Return a GPU's name as `nvidia-smi -L` spells it, which is the same in every process."""
    return f"GPU-{uuid.UUID(bytes=gpu_uuid)}"


def visible_gpus() -> dict[str, int]:
    """Return this process's ordinal for each label, without opening any GPU."""
    cu = driver.load()
    try:
        handles = [checked(cu.cuDeviceGet, n) for n in range(checked(cu.cuDeviceGetCount))]
        uuids = [bytes(checked(cu.cuDeviceGetUuid, handle).bytes) for handle in handles]
    except CudaError as error:
        raise Unavailable(f"the GPUs cannot be listed: {error}") from None
    return {label_of(each): ordinal for ordinal, each in enumerate(uuids)}


def open_labelled(label: str) -> "Device":
    """Open the GPU that has this label, whichever ordinal it has in this process."""
    visible = visible_gpus()
    if label not in visible:
        raise Unavailable(
            f"{label!r:.80} is not among this process's GPUs ({', '.join(visible) or 'none'}); "
            "check nvidia-smi -L and CUDA_VISIBLE_DEVICES"
        )
    return open_device(visible[label])


def ordinal_of(address: int) -> int:
    """Return the ordinal of the GPU that holds this address."""
    cu = driver.load()
    which = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    try:
        return int(checked(cu.cuPointerGetAttribute, which, address))
    except CudaError as error:
        raise InvalidArgument(f"the tensor is not in GPU memory: {error}") from None


class Device:
    """One GPU, used through its primary context, which is the one that the engine uses too.

    `open_device` makes one for each GPU, and it lasts as long as the process. Any thread may call,
    inside `current()`. A call that fails raises `CudaError`. The caller frees what it makes here.
    """

    def __init__(self, cu: Any, ordinal: int) -> None:
        self._cu = cu
        self.ordinal = ordinal
        handle = checked(cu.cuDeviceGet, ordinal)
        self.name: str = checked(cu.cuDeviceGetName, 128, handle).partition(b"\0")[0].decode()
        self.uuid: bytes = bytes(checked(cu.cuDeviceGetUuid, handle).bytes)
        self.label = label_of(self.uuid)
        self.total_bytes = int(checked(cu.cuDeviceTotalMem, handle))
        processors = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.processors: int = checked(cu.cuDeviceGetAttribute, processors, handle)
        self._context = checked(cu.cuDevicePrimaryCtxRetain, handle)
        self.tracker = tracker_for(cu)
        self._kernels: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Use this device on this thread, without spoiling a graph that the engine is capturing.

        Inside another such block it calls nothing, since each driver call gives up the GIL.
        """
        if (outer := getattr(_thread, "device", None)) is self:
            yield
            return
        cu = self._cu
        checked(cu.cuCtxPushCurrent, self._context)
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _, mode = cu.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            _thread.device = self
            yield
        finally:
            _thread.device = outer
            if mode is not None:
                cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    # Private memory

    @property
    def granule_bytes(self) -> int:
        return self.tracker.granule_bytes(self.ordinal)

    def free_bytes(self) -> int:
        return int(checked(self._cu.cuMemGetInfo))

    def allocate(self, size_bytes: int) -> int:
        return self.tracker.create(self.ordinal, size_bytes, HandleType.NONE).address

    def free(self, address: int) -> None:
        """Free memory from `allocate`. Nothing may be touching it."""
        self.tracker.unmap(address)

    def vacate(self, address: int) -> None:
        """Free the memory and lose its bytes, but keep its address for `refill`."""
        self.tracker.vacate(self.tracker.whole(address).allocation)

    def refill(self, address: int) -> None:
        self.tracker.refill(self.tracker.whole(address).allocation)

    def allocate_pinned(self, size_bytes: int) -> int:
        flags = self._cu.CU_MEMHOSTALLOC_PORTABLE | self._cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(checked(self._cu.cuMemHostAlloc, size_bytes, flags))

    def free_pinned(self, address: int) -> None:
        checked(self._cu.cuMemFreeHost, address)

    def register(self, address: int, size_bytes: int) -> None:
        """Pin host memory, so that DMA and kernels reach it at the same address."""
        cu = self._cu
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        checked(cu.cuMemHostRegister, address, size_bytes, flags)
        status, on_device = cu.cuMemHostGetDevicePointer(address, 0)
        if status or int(on_device) != address:
            self.unregister(address)
            raise CudaError("this GPU cannot reach host memory at its host address")

    def unregister(self, address: int) -> None:
        checked(self._cu.cuMemHostUnregister, address)

    # Streams and events

    def create_stream(self) -> int:
        """Make a stream of the highest priority, which does not wait for the default stream."""
        cu = self._cu
        _, _, highest = cu.cuCtxGetStreamPriorityRange()
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(checked(cu.cuStreamCreateWithPriority, flags, highest))

    def destroy_stream(self, stream: int) -> None:
        checked(self._cu.cuStreamDestroy, stream)

    def synchronize(self, stream: int) -> None:
        checked(self._cu.cuStreamSynchronize, stream)

    def synchronize_all(self) -> None:
        """Wait for all of this process's work on the GPU, the engine's included."""
        checked(self._cu.cuCtxSynchronize)

    def create_event(self) -> int:
        flags = self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        return int(checked(self._cu.cuEventCreate, flags))

    def destroy_event(self, event: int) -> None:
        checked(self._cu.cuEventDestroy, event)

    def record(self, event: int, stream: int) -> None:
        checked(self._cu.cuEventRecord, event, stream)

    def order_after(self, stream: int, event: int) -> None:
        checked(self._cu.cuStreamWaitEvent, stream, event, 0)

    def wait_for(self, event: int) -> None:
        checked(self._cu.cuEventSynchronize, event)

    def has_happened(self, event: int) -> bool:
        (status,) = self._cu.cuEventQuery(event)
        if status and status != self._cu.CUresult.CUDA_ERROR_NOT_READY:
            raise CudaError(f"cuEventQuery failed with {status.name}")
        return not status

    # Copies

    def zero(self, address: int, size_bytes: int) -> None:
        checked(self._cu.cuMemsetD8Async, address, 0, size_bytes, 0)
        self.synchronize(0)

    def copy(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        checked(self._cu.cuMemcpyAsync, target, source, size_bytes, stream)

    def copy_rows(
        self, target: tuple[int, int], source: tuple[int, int], width: int, rows: int, stream: int
    ) -> None:
        """Queue one DMA of `rows` pieces of `width` bytes. Each end is an address and a pitch."""
        if rows == 1 or target[1] == source[1] == width:
            self.copy(target[0], source[0], width * rows, stream)
            return
        cu = self._cu
        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.dstPitch = target
        copy.srcDevice, copy.srcPitch = source
        copy.WidthInBytes, copy.Height = width, rows
        checked(cu.cuMemcpy2DAsync, copy, stream)

    def load_kernels(self) -> None:
        """The driver compiles them in a few seconds, unless its cache has them."""
        if not self._kernels:
            text = resources.files(__package__).joinpath("copy_frames.ptx").read_bytes() + b"\0"
            module = checked(self._cu.cuModuleLoadData, np.frombuffer(text, np.uint8).ctypes.data)
            find = functools.partial(checked, self._cu.cuModuleGetFunction, module)
            self._kernels = {name: find(name) for name in KERNELS.values()}

    def launch(self, kernel: bytes, job: Sequence[int], thread_blocks: int, stream: int) -> None:
        """Queue one of `KERNELS`. `job` holds the fields of its `Job`, in order."""
        # The driver takes an array of pointers to the arguments. Here the array is the first word,
        # and the only argument is the rest.
        words = np.array([0, *job], np.int64)
        pointers = words.ctypes.data
        words[0] = pointers + 8
        shape = (thread_blocks, 1, 1, KERNEL_THREADS, 1, 1)
        checked(self._cu.cuLaunchKernel, self._kernels[kernel], *shape, 0, stream, pointers, 0)
