"""A stand-in for the CUDA driver, for machines with no GPU. It works across processes.

An allocation is a locked file in one directory, so it counts as used for exactly as long as any
process has a handle, an FD or a mapping of it. Streams are lazy: queued work runs only when
something waits for it, so a missing wait shows as wrong bytes. A misuse that the real driver would
answer with a hang or a crash is an AssertionError. The tests that use it also run on a real GPU.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import itertools
import mmap
import os
import secrets
import threading
import uuid
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

from cuda.bindings import driver as bindings

from gpucache.cuda import device, driver
from tests.cuda import fake_kernels

GPU_BYTES, GRANULE_BYTES = 1 << 30, 2 << 20
LABELS = [f"GPU-{uuid.UUID(bytes=bytes([0xA0 + n]) * 16)}" for n in range(3)]
DIRECTORY_VARIABLE = "GPUCACHE_TEST_FAKE_GPU"
_RESULT, _STATE = bindings.CUresult, bindings.CUprocessState
_FIXED, _NOTHING = 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def install(monkeypatch, tmp_path):
    """Replaces the driver in this process, and in every Python that it starts."""
    directory = tmp_path / "fake-gpu"
    directory.mkdir()
    here = Path(__file__).parent
    paths = [here / "fake_gpu_site", here.parent.parent, os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(each) for each in paths if each))
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(directory))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake = FakeDriver(directory)
    monkeypatch.setattr(driver, "load", lambda: fake)
    return fake


def install_in_child():
    """The choice of driver is made at its first use, since a fork server outlives its test."""
    load_real = driver.load

    @functools.cache
    def load():
        directory = os.environ.get(DIRECTORY_VARIABLE)
        return FakeDriver(Path(directory)) if directory else load_real()

    driver.load = load


class _Refusal(Exception):
    pass


def _require(condition, code="INVALID_VALUE"):
    if not condition:
        raise _Refusal(getattr(_RESULT, f"CUDA_ERROR_{code}"))


class FakeDriver:
    """The method `_Name` implements `cuName`. The types and constants are the real bindings'."""

    def __init__(self, directory):
        self.directory = directory
        self.memory = {}  # This has the size of each address range and pinned allocation.
        self.registered = set()
        self.events = {}
        self.handles = {}
        self.mappings = {}
        self.dma_bytes = 0
        self.broken = False
        self._state = _STATE.CU_PROCESS_STATE_RUNNING
        self._streams = defaultdict(deque)
        self._ids = itertools.count(16)
        self._lock = threading.RLock()
        self._contexts = defaultdict(list)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2")
        self._gpus = [int(each) for each in visible.split(",") if each]

    def fail(self, call, after=0):
        """Have `call` fail once, in whichever process makes it, after so many successes."""
        (self.directory / call).write_text(str(after))

    def synchronize(self, stream):
        self._StreamSynchronize(stream)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(bindings, name)
        body = object.__getattribute__(self, f"_{name[2:]}")
        needs_no_context = name.startswith(("cuCheckpoint", "cuDevice", "cuCtxPush", "cuPointer"))

        def call(*arguments):
            with self._lock:
                running = self._state == _STATE.CU_PROCESS_STATE_RUNNING
                assert running or "Checkpoint" in name, f"{name} would hang in a locked process"
                try:
                    _require(needs_no_context or self._stack, "INVALID_CONTEXT")
                    _require(not self._is_due_to_fail(name), "UNKNOWN")
                    result = body(*arguments)
                except _Refusal as refusal:
                    return (refusal.args[0],) if name == "cuEventQuery" else (refusal.args[0], None)
                except OSError:
                    return _RESULT.CUDA_ERROR_OPERATING_SYSTEM, None
            results = result if isinstance(result, tuple) else () if result is None else (result,)
            return _RESULT.CUDA_SUCCESS, *results

        call.__name__ = name
        setattr(self, name, call)
        return call

    def _is_due_to_fail(self, name):
        if not os.path.exists(plan := f"{self.directory}/{name}"):
            return False
        if left := int(Path(plan).read_text()):
            self.fail(name, left - 1)
        else:
            os.unlink(plan)
        return not left

    # Devices and contexts

    @property
    def _stack(self):
        return self._contexts[threading.get_ident()]

    def _DeviceGetCount(self):
        return len(self._gpus)

    def _DeviceGet(self, ordinal):
        _require(0 <= ordinal < len(self._gpus), "INVALID_DEVICE")
        return self._gpus[ordinal]

    def _DeviceGetName(self, *_):
        return b"fake GPU\0"

    def _DeviceGetUuid(self, gpu):
        return SimpleNamespace(bytes=uuid.UUID(LABELS[gpu][4:]).bytes)

    def _DeviceGetAttribute(self, *_):
        return 4

    def _DeviceTotalMem(self, _):
        return GPU_BYTES

    def _DevicePrimaryCtxRetain(self, gpu):
        return gpu

    def _CtxPushCurrent(self, gpu):
        self._stack.append(gpu)

    def _CtxPopCurrent(self):
        return self._stack.pop()

    def _ThreadExchangeStreamCaptureMode(self, mode):
        return mode

    def _PointerGetAttribute(self, _, address):
        """A host tensor counts as being on the first GPU."""
        gpus = self.mappings[address].access if address in self.mappings else ()
        return next(map(self._gpus.index, gpus), 0)

    # GPU memory

    def _MemGetInfo(self, gpu=None):
        used = 0
        for path in self.directory.glob(f"gpu{self._stack[-1] if gpu is None else gpu}-*"):
            with contextlib.suppress(FileNotFoundError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    used += path.stat().st_size
        return GPU_BYTES - used, GPU_BYTES

    def _MemGetAllocationGranularity(self, *_):
        return GRANULE_BYTES

    def _MemCreate(self, size_bytes, properties, _):
        gpu = self._DeviceGet(properties.location.id)
        _require(size_bytes and size_bytes % GRANULE_BYTES == 0)
        _require(size_bytes <= self._MemGetInfo(gpu)[0], "OUT_OF_MEMORY")
        path = self.directory / secrets.token_hex(8)
        fd = os.open(path, os.O_RDWR | os.O_CREAT)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, b"somebody's old bytes")
        os.ftruncate(fd, size_bytes)
        path.rename(path.with_name(f"gpu{gpu}-{path.name}"))
        return self._new_handle(fd, ctypes.c_int.from_address(properties.getPtr() + 4).value)

    def _new_handle(self, fd, types):
        self.handles[handle := next(self._ids)] = SimpleNamespace(fd=fd, types=types)
        return handle

    def _MemRelease(self, handle):
        os.close(self.handles.pop(handle).fd)

    def _MemExportToShareableHandle(self, handle, kind, _):
        _require(self.handles[handle].types & kind)
        return os.dup(self.handles[handle].fd)

    def _MemImportFromShareableHandle(self, fd, kind):
        name = Path(os.readlink(f"/proc/self/fd/{fd}")).name
        _require(name.startswith(tuple(f"gpu{gpu}-" for gpu in self._gpus)), "INVALID_DEVICE")
        return self._new_handle(os.dup(fd), kind)

    def _MemAddressReserve(self, size_bytes, *_):
        self.memory[address := _libc.mmap(None, size_bytes, 0, _NOTHING, -1, 0)] = size_bytes
        return address

    def _MemAddressFree(self, address, size_bytes):
        assert self.memory.pop(address) == size_bytes and address not in self.mappings
        _libc.munmap(address, size_bytes)

    def _MemMap(self, address, size_bytes, offset, handle, _):
        held = self.handles[handle]
        _require(address in self.memory and address not in self.mappings)
        _require(not offset and size_bytes == os.fstat(held.fd).st_size, "NOT_SUPPORTED")
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _libc.mmap(address, size_bytes, access, mmap.MAP_SHARED | _FIXED, held.fd, 0)
        self.mappings[address] = SimpleNamespace(size_bytes=size_bytes, types=held.types, access={})

    def _MemSetAccess(self, address, size_bytes, grants, count):
        _require(address in self.mappings and self.mappings[address].size_bytes == size_bytes)
        for grant in grants[:count]:
            self.mappings[address].access[self._DeviceGet(grant.location.id)] = int(grant.flags)

    def _MemUnmap(self, address, size_bytes):
        assert self.mappings.pop(address).size_bytes == size_bytes
        _libc.mmap(address, size_bytes, 0, _NOTHING | _FIXED, -1, 0)

    def _check_reach(self, address, size_bytes):
        """Any address outside a reserved range counts as host memory."""
        for start, reserved_bytes in list(self.memory.items()):
            if start <= address < start + reserved_bytes and start not in self.registered:
                mapping = self.mappings.get(start)
                _require(mapping and mapping.access.get(self._stack[-1]))
                _require(address + size_bytes <= start + mapping.size_bytes)

    # Host memory

    def _MemHostAlloc(self, size_bytes, _):
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.memory[address := _libc.mmap(None, size_bytes, access, _NOTHING, -1, 0)] = size_bytes
        self.registered.add(address)
        return address

    def _MemFreeHost(self, address):
        self.registered.remove(address)
        _libc.munmap(address, self.memory.pop(address))

    def _MemHostRegister(self, address, *_):
        _require(address not in self.registered, "HOST_MEMORY_ALREADY_REGISTERED")
        self.registered.add(address)

    def _MemHostGetDevicePointer(self, address, _):
        return address

    def _MemHostUnregister(self, address):
        self.registered.remove(address)

    # Streams and events

    def _queue(self, stream):
        per_thread = stream == device.THREAD_STREAM
        return self._streams[(threading.get_ident(), self._stack[-1]) if per_thread else stream]

    def _run(self, queue, enough):
        with self._lock:
            while not enough():
                queue.popleft()()

    def _CtxGetStreamPriorityRange(self):
        return 0, -5

    def _StreamCreateWithPriority(self, *_):
        return next(self._ids)

    def _StreamDestroy(self, stream):
        assert not self._streams.pop(stream, None)

    def _StreamSynchronize(self, stream):
        self._run(queue := self._queue(stream), lambda: not queue)

    def _CtxSynchronize(self):
        for queue in list(self._streams.values()):
            self._run(queue, lambda queue=queue: not queue)

    def _EventCreate(self, _):
        self.events[event := next(self._ids)] = (None, [True])
        return event

    def _EventDestroy(self, event):
        del self.events[event]

    def _EventRecord(self, event, stream):
        self.events[event] = queue, happened = self._queue(stream), []
        queue.append(lambda: happened.append(True))

    def _StreamWaitEvent(self, stream, event, _):
        source, happened = self.events[event]
        self._queue(stream).append(lambda: self._run(source, lambda: happened))

    def _EventSynchronize(self, event):
        queue, happened = self.events[event]
        self._run(queue, lambda: happened)

    _EventQuery = _EventSynchronize

    # Copies and the kernel

    def _MemsetD8Async(self, address, value, size_bytes, stream):
        self._check_reach(address, size_bytes)
        self._queue(stream).append(lambda: ctypes.memset(address, value, size_bytes))

    def _MemcpyAsync(self, target, source, size_bytes, stream):
        self._check_reach(target, size_bytes)
        self._check_reach(source, size_bytes)
        self.dma_bytes += size_bytes
        self._queue(stream).append(lambda: ctypes.memmove(target, source, size_bytes))

    def _Memcpy2DAsync(self, copy, stream):
        for row in range(copy.Height):
            target = int(copy.dstDevice) + row * copy.dstPitch
            source = int(copy.srcDevice) + row * copy.srcPitch
            self._MemcpyAsync(target, source, copy.WidthInBytes, stream)

    def _ModuleLoadData(self, _):
        return "module"

    def _ModuleGetFunction(self, _, name):
        return name

    def _LaunchKernel(self, kernel, thread_blocks, *rest):
        *_, stream, pointers, _ = rest
        _require(not self.broken, "LAUNCH_FAILED")
        _require(thread_blocks > 0)
        self._queue(stream).append(fake_kernels.launch(kernel, pointers))

    # The checkpoint

    def _CheckpointProcessGetState(self, _):
        return self._state

    def _step(self, before, after):
        _require(self._state == getattr(_STATE, f"CU_PROCESS_STATE_{before}"), "ILLEGAL_STATE")
        self._state = getattr(_STATE, f"CU_PROCESS_STATE_{after}")

    def _CheckpointProcessLock(self, *_):
        self._step("RUNNING", "LOCKED")

    def _CheckpointProcessCheckpoint(self, *_):
        held = [*self.handles.values(), *self.mappings.values()]
        _require(not any(each.types for each in held), "NOT_SUPPORTED")
        self._step("LOCKED", "CHECKPOINTED")
        atexit.register(os.abort)  # The real driver's exit handler crashes in this state.

    def _CheckpointProcessRestore(self, *_):
        atexit.unregister(os.abort)
        self._step("CHECKPOINTED", "LOCKED")

    def _CheckpointProcessUnlock(self, *_):
        self._step("LOCKED", "RUNNING")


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
