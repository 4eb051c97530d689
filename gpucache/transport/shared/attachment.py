"""The client's end of the shared path: the server's segments that this process has mapped.

Transfers ask for segments from any thread. A watcher thread receives the server's notices and maps
the segments, and an optional warming thread asks for them ahead of their use.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.cuda.device import Device
from gpucache.errors import Cause, Fault
from gpucache.memory.mappings import GpuMapping, HostMapping, Mapping, import_gpu
from gpucache.transport.addresses import bindable
from gpucache.transport.data_path import Copy, Grant, Memory, Places, Unmappable
from gpucache.transport.shared import packets
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import messages

_WARM_TIMEOUT_S = 10.0


@dataclass(slots=True, eq=False)
class _Import:
    """A segment that was asked for. `Attachment._changed` guards `users` and `retired`."""

    device: Device | None
    mapping: Future[Mapping] = field(default_factory=Future)
    # This gives the segment's address, size and whether it is on a GPU, for each device that can
    # reach it. None stands for the CPU.
    reach: dict[Device | None, tuple[int, int, bool]] = field(default_factory=dict)
    users: int = 0
    retired: bool = False


class Attachment:
    """The `DataPath` through one server's mapped segments. It can outlive a control connection.

    Any thread may call, and `_changed` guards the state. A segment is mapped when it is first
    needed. It is unmapped once it is retired and no transfer holds it, and then the server is told.
    A segment that cannot be mapped raises `Unmappable` and leaves the others usable.

    If the socket fails, the watcher sets `closing`, calls `on_lost`, waits for the transfers under
    way, and unmaps everything. No mapping is ever removed while a transfer holds it.
    """

    def __init__(
        self,
        ticket: messages.AttachTicket,
        deadline: Deadline,
        recorder: StatsRecorder,
        on_lost: Callable[[], None],
    ) -> None:
        """Redeem the ticket, or raise `Unmappable` if the server's socket is out of reach."""
        self.closing = False
        self._suspended = False
        self._recorder = recorder
        self._on_lost = on_lost
        self._changed = threading.Condition()
        self._imports: dict[int, _Import] = {}
        self._offered: set[int] = set()
        self._to_warm: set[int] = set()
        self._warm_for: Device | None = None
        self._socket = _redeem(ticket, deadline)
        self._watcher = threading.Thread(target=self._watch, name="gpucache-notices", daemon=True)
        self._watcher.start()

    def lease_bytes(self, *, is_fill: bool) -> int:
        return sys.maxsize  # Any lease that a server grants is copied long before it expires.

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        with contextlib.ExitStack() as ending:
            places = ending.enter_context(self._places(grant, memory.device, deadline))
            count = ending.enter_context(memory.copying(grant, places, deadline))
            return Copy(count, ending.pop_all())

    @contextlib.contextmanager
    def _places(self, grant: Grant, device: Device | None, deadline: Deadline) -> Iterator[Places]:
        """Hold a grant's segments, mapped so that `device`, or else the CPU, can reach them."""
        ids = sorted(set(grant.segments.tolist()))
        with self._held(ids, device, deadline) as held:
            columns = np.array([ids, *zip(*(each.reach[device] for each in held), strict=True)])
            _, base, size, on_gpu = columns.take(columns[0].searchsorted(grant.segments), axis=1)
            if grant.offsets.min() < 0 or (size - grant.offsets).min() < grant.block_bytes:
                raise Fault(Cause.CORRUPT, "the server named a place outside its segment")
            yield Places(base + grant.offsets, on_gpu != 0)
        counter = "shared_bytes_written" if grant.is_fill else "shared_bytes_read"
        self._recorder.add(**{counter: len(grant.positions) * grant.block_bytes})

    def warm(self, device: Device) -> None:
        """From now on, map and pin the tenant's segments in the background, ahead of their use."""
        # If no thread can start, each transfer still maps the segments that it needs.
        with self._changed, contextlib.suppress(RuntimeError):
            if self._warm_for is None:
                threading.Thread(target=self._warm, name="gpucache-warm", daemon=True).start()
                self._warm_for, self._to_warm = device, set(self._offered)

    def suspend(self, deadline: Deadline) -> None:
        """Unmap each segment once it is unused, and refuse GPU transfers until `resume`."""
        with self._changed:
            self._suspended, leaving = True, dict(self._imports)
            for entry in leaving.values():
                entry.retired = True
        for segment in leaving:
            self._unmap_if_unused(segment)
        with self._changed:
            while any(self._imports.get(key) is entry for key, entry in leaving.items()):
                self._changed.wait(deadline.left_s())

    def resume(self) -> None:
        with self._changed:
            self._suspended, self._to_warm = False, set(self._offered)
            self._changed.notify_all()

    def close(self) -> None:
        """Return at once. The watcher then waits for transfers, unmaps, and tells the server."""
        with self._changed:
            self.closing = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def join(self, timeout_s: float) -> None:
        if threading.current_thread() is not self._watcher:
            self._watcher.join(timeout_s)

    def abandon(self) -> None:
        self._socket.close()

    @contextlib.contextmanager
    def _held(
        self, ids: list[int], device: Device | None, deadline: Deadline
    ) -> Iterator[Iterable[_Import]]:
        held: dict[int, _Import] = {}
        try:
            while len(held) < len(ids):
                # One hold of the lock takes every ready segment, up to the first that is not ready.
                with self._changed:
                    for segment in ids[len(held) :]:
                        held[segment] = entry = self._use(segment, device)
                        if device not in entry.reach:
                            break
                if device not in entry.reach:
                    entry.reach[device] = _reach(deadline.wait(entry.mapping), device, deadline)
            yield held.values()
        finally:
            with self._changed:
                for entry in held.values():
                    entry.users -= 1
                if self.closing:
                    self._changed.notify_all()
            for segment, entry in held.items():
                if entry.retired:
                    self._unmap_if_unused(segment)

    def _use(self, segment: int, device: Device | None) -> _Import:
        if self._suspended and device is not None:
            raise Fault(Cause.CANCELLED, "the client is suspended; call its resume()")
        entry = self._imports.get(segment)
        if self.closing or (entry and entry.retired):
            raise Unmappable("the segment is being unmapped")
        if entry is None:
            entry = self._imports[segment] = _Import(device)
            self._send(messages.Want(segment, device.uuid if device else None))
        entry.users += 1
        return entry

    def _warm(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.closing or self._to_warm)
                if self.closing:
                    return
                self._to_warm.remove(segment := min(self._to_warm))
            deadline = Deadline.after(_WARM_TIMEOUT_S)
            with (
                contextlib.suppress(Unmappable, Fault),
                self._held([segment], self._warm_for, deadline),
            ):
                pass

    def _watch(self) -> None:
        try:
            while True:
                notice, fd = packets.receive(self._socket, messages.Notice)
                try:
                    self._on_notice(notice, fd)
                finally:
                    if fd is not None:
                        os.close(fd)
        except (OSError, Fault):
            pass
        finally:
            self._finish()

    def _on_notice(self, notice: messages.Notice, fd: int | None) -> None:
        match notice:
            case messages.Offer(segment):
                with self._changed:
                    self._offered.add(segment)
                    self._to_warm.add(segment)
                    self._changed.notify_all()
            case messages.Unmap(segment):
                with self._changed:
                    self._offered.discard(segment)
                    self._to_warm.discard(segment)
                    if entry := self._imports.get(segment):
                        entry.retired = True
                self._unmap_if_unused(segment)
            case messages.Withheld(segment, detail):
                self._fail(segment, detail)
            case messages.Handle(segment):
                entry = self._imports[segment]
                try:
                    entry.mapping.set_result(_map(notice, fd, entry.device))
                except (OSError, Fault) as error:
                    self._send(messages.Unmapped(segment))
                    self._fail(segment, f"a segment could not be mapped: {error}")
                if entry.retired:  # It was retired while its handle was on the way.
                    self._unmap_if_unused(segment)

    def _fail(self, segment: int, detail: str) -> None:
        with self._changed:
            self._imports.pop(segment).mapping.set_exception(Unmappable(detail))
            self._changed.notify_all()

    def _unmap_if_unused(self, segment: int) -> None:
        with self._changed:
            entry = self._imports.get(segment)
            if entry is None or entry.users or not entry.mapping.done():
                return
            entry.retired = True
            entry.users += 1  # This keeps other threads from unmapping it too.
        try:
            entry.mapping.result().close()
        except Fault as fault:
            self._recorder.fault(fault)
        with self._changed:
            del self._imports[segment]
            self._send(messages.Unmapped(segment))
            self._changed.notify_all()

    def _finish(self) -> None:
        with self._changed:
            asked_to, self.closing = self.closing, True
            for segment in [key for key, each in self._imports.items() if not each.mapping.done()]:
                self._fail(segment, "the shared path was closed")
            self._changed.notify_all()
        if not asked_to:
            self._on_lost()
        with self._changed:
            self._changed.wait_for(lambda: not any(each.users for each in self._imports.values()))
        for segment in list(self._imports):
            self._unmap_if_unused(segment)
        with self._changed:
            self._changed.wait_for(lambda: not self._imports)  # A transfer may be unmapping one.
            self._send(messages.Detach())
            self._socket.close()

    def _send(self, request: messages.SharedRequest) -> None:
        # A send times out only if the server hangs. The shutdown then makes the watcher finish.
        try:
            packets.send(self._socket, request)
        except OSError:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)


class Attachments:
    """All of a client's attachments, so that they are warmed and suspended together. Any thread.

    An attachment that is added later gets the same treatment. If `suspend` times out, some
    attachments may be suspended, and the caller must call `resume`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: weakref.WeakSet[Attachment] = weakref.WeakSet()
        self._suspended = False
        self._warm_for: Device | None = None

    def add(self, attachment: Attachment) -> Attachment:
        with self._lock:
            self._all.add(attachment)
            if self._suspended:
                attachment.suspend(Deadline.after(0))  # It has nothing to unmap, so it never waits.
            if self._warm_for is not None:
                attachment.warm(self._warm_for)
        return attachment

    def warm(self, device: Device) -> None:
        with self._lock:
            self._warm_for = device
            for each in self._all:
                each.warm(device)

    def suspend(self, deadline: Deadline) -> None:
        with self._lock:
            self._suspended, attachments = True, list(self._all)
        for each in attachments:
            each.suspend(deadline)

    def resume(self) -> None:
        with self._lock:
            self._suspended = False
            for each in self._all:
                each.resume()


def _redeem(ticket: messages.AttachTicket, deadline: Deadline) -> socket.socket:
    path = Path(os.environ.get("GPUCACHE_SOCKET") or os.fsdecode(ticket.path))
    timeout_s = deadline.left_s()
    try:
        with bindable(path) as name:
            sock = packets.attach(name, ticket, timeout_s)
    except TimeoutError:
        raise Fault(Cause.TIMEOUT, f"{path} did not answer in time") from None
    except (OSError, Fault) as error:
        if isinstance(error, Fault) and error.cause is Cause.DENIED:
            raise Unmappable(f"{path} {error}") from None
        raise Unmappable(
            f"cannot attach at {path} ({error}); if the server is on this machine, mount its "
            "socket here and name it in GPUCACHE_SOCKET"
        ) from None
    sock.setblocking(True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 500_000))
    return sock


def _map(handle: messages.Handle, fd: int | None, device: Device | None) -> Mapping:
    if fd is None:
        raise OSError("its FD did not arrive; raise ulimit -n")
    if not handle.on_gpu:
        return HostMapping(fd, handle.size_bytes)
    assert device is not None
    return import_gpu(fd, handle.size_bytes, device, handle.allocation)


def _reach(mapping: Mapping, device: Device | None, deadline: Deadline) -> tuple[int, int, bool]:
    if isinstance(mapping, GpuMapping):
        if mapping.device is not device:
            raise Unmappable("the blocks are on a GPU that this transfer does not use")
    elif device is not None:
        deadline.left_s()
        try:
            mapping.pin_for(device)
        except Fault as fault:
            raise Unmappable(f"a segment could not be pinned: {fault}") from None
    return mapping.address, mapping.size_bytes, isinstance(mapping, GpuMapping)
