"""Keeps the GPU memory that this process has made or imported through `gpucache.vmm`."""

import contextlib
import os
import threading
from concurrent.futures import Future

from gpucache.base.deadline import Deadline
from gpucache.base.sizes import format_size
from gpucache.cuda import driver
from gpucache.cuda.allocations import Allocation, Origin, tracker_for
from gpucache.cuda.device import Device, open_device
from gpucache.errors import Cause, Fault, InvalidArgument
from gpucache.memory import mappings
from gpucache.memory.carriers import Carriers
from gpucache.memory.exports import ExportCache
from gpucache.memory.headroom import headroom
from gpucache.memory.mappings import GpuMapping
from gpucache.vmm.creator import Creator
from gpucache.vmm.importer import CreatorConnection
from gpucache.vmm.ticket import Ticket


class Sharing:
    """The process's mappings, its Creator, and its connections to other creators.

    Any thread may call while it holds `lock`. The Creator's threads never take that lock, so two
    processes can redeem each other's tickets at once.

    A `suspend` that fails is undone. If `resume` or that undoing fails, the process stays suspended
    with every byte kept, and `resume` may be called again.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.mapped: dict[Allocation, list[GpuMapping]] = {}
        self._exports = ExportCache()
        self._creator: Creator | None = None
        self._connections: dict[bytes, CreatorConnection] = {}  # The key is the socket's name.
        self._tickets: dict[Allocation, Ticket] = {}  # Only imports have one here.
        self._carriers: Carriers | None = None
        self._carried: list[GpuMapping] = []
        self._vacated_imports: dict[Allocation, None] = {}  # `resume` redeems these again.

    @property
    def is_suspended(self) -> bool:
        return self._carriers is not None or bool(self._vacated_imports)

    @property
    def carrier_bytes(self) -> int:
        return sum(each.size_bytes for each in self._carried)

    def check_running(self) -> None:
        if self.is_suspended:
            raise InvalidArgument("this process's GPU memory is suspended; call vmm.resume()")

    def add(self, mapping: GpuMapping) -> GpuMapping:
        self.mapped.setdefault(mapping.allocation, []).append(mapping)
        return mapping

    def ticket(self, mapping: GpuMapping) -> Ticket:
        if mapping.allocation in self._tickets:
            return self._tickets[mapping.allocation]
        if mapping.allocation.origin is not Origin.CREATED:
            raise InvalidArgument(
                f"{mapping.allocation.origin} GPU memory has no ticket; allocate it with "
                "handle_types=HandleType.POSIX_FD"
            )
        self._creator = self._creator or Creator(self._exports)
        return self._creator.offer(self.mapped[mapping.allocation][0])

    def redeem(self, ticket: Ticket, device: Device, deadline: Deadline) -> GpuMapping:
        if known := next((each for each in self.mapped if each.id == ticket.allocation), None):
            return self.add(_map_again(known, device))
        if ticket.creator not in self._connections:
            self._connections[ticket.creator] = CreatorConnection(ticket, deadline)
        try:
            with self._connections[ticket.creator].fresh_fd(ticket, deadline) as fd:
                mapping = mappings.import_gpu(fd, ticket.size_bytes, device, ticket.allocation)
            self._tickets[mapping.allocation] = ticket
        finally:
            self._disconnect_if_idle(ticket.creator)
        return self.add(mapping)

    def close(self, mapping: GpuMapping) -> None:
        if self._carriers is not None:
            self.check_running()
        allocation, siblings = mapping.allocation, self.mapped[mapping.allocation]
        if len(siblings) == 1 and self._creator is not None:
            self._creator.withdraw(allocation)
        mapping.close()
        siblings.remove(mapping)
        if not siblings:
            del self.mapped[allocation]
            self._vacated_imports.pop(allocation, None)
            if ticket := self._tickets.pop(allocation, None):
                self._connections[ticket.creator].release(ticket)
                self._disconnect_if_idle(ticket.creator)

    def blockers(self, deadline: Deadline) -> list[str]:
        tracker = tracker_for(driver.load())
        if found := tracker.blockers():
            return found
        imported = (each for each in tracker.allocations() if each.origin is Origin.IMPORTED)
        if any(each not in self.mapped for each in imported):
            found.append("a client has a server's GPU memory mapped; call its suspend() first")
        needed, room = sum(each.size_bytes for each in self._created()), headroom()
        if needed > room.size_bytes:
            found.append(
                f"carriers of {format_size(needed)} do not fit in the "
                f"{format_size(room.size_bytes)} left by {room.source}"
            )
        for allocation, ticket in self._tickets.items():
            try:
                if (fd := self._connections[ticket.creator].ask(ticket, deadline)) is not None:
                    os.close(fd)
            except Fault as fault:
                found.append(f"the import {allocation.id.hex()} could not come back: {fault}")
        return found

    def suspend(self, timeout_s: float, checkpoint: bool) -> None:
        deadline = Deadline.after(timeout_s)
        if blockers := self.blockers(deadline):
            raise Fault(Cause.BUSY, "; ".join(blockers))
        for device in {each.device for own in self.mapped.values() for each in own}:
            _await_idle(device, deadline)
        self._carriers = Carriers([])
        try:
            # The carriers get mappings of their own, since the caller's may be read-only.
            for allocation in self._created():
                self._carried.append(_map_again(allocation, open_device(allocation.ordinal)))
            self._carriers = Carriers(list(self._carried))
            self._exports.quiesce(deadline.left_s())
            # Imports are unmapped before we wait for our own importers. Otherwise two ranks that
            # import from each other would wait for each other.
            for allocation, ticket in self._tickets.items():
                self._vacated_imports[allocation] = None
                with (device := self.mapped[allocation][0].device).current():
                    device.tracker.vacate(allocation)
                self._connections[ticket.creator].release(ticket)
            if self._creator is not None:
                self._creator.await_importers(deadline)
            self._carriers.move_to_host(deadline.left_s())
            if checkpoint:
                self._carriers.take_checkpoint(deadline.left_s())
        except Fault as fault:
            try:
                self.resume(timeout_s)
            except Fault as worse:
                detail = f"{fault}; undoing it failed too, so call resume(): {worse}"
                raise Fault(fault.cause, detail) from None
            raise

    def resume(self, timeout_s: float) -> None:
        deadline = Deadline.after(timeout_s)
        if self._carriers is not None:
            self._carriers.move_to_gpu(timeout_s)
            self._exports.resume()
            carriers, self._carriers = self._carriers, None
            carriers.free()
            while self._carried:
                self._carried.pop().close()
        for allocation in list(self._vacated_imports):
            ticket, device = self._tickets[allocation], self.mapped[allocation][0].device
            with device.current():
                device.tracker.vacate(allocation)  # An earlier failure may have left part of it.
                try:
                    with self._connections[ticket.creator].fresh_fd(ticket, deadline) as fd:
                        device.tracker.refill(allocation, fd)
                except Fault as fault:
                    device.tracker.vacate(allocation)
                    raise Fault(fault.cause, f"the import {allocation.id.hex()}: {fault}") from None
            del self._vacated_imports[allocation]

    def abandon(self) -> None:
        """Close a forked child's copies of the FDs, which would keep the parent's memory alive."""
        for part in (self._exports, self._creator, *self._connections.values()):
            if part is not None:
                part.abandon()

    def _created(self) -> list[Allocation]:
        return [each for each in self.mapped if each.origin is Origin.CREATED]

    def _disconnect_if_idle(self, creator: bytes) -> None:
        if all(each.creator != creator for each in self._tickets.values()):
            self._connections.pop(creator).close()


def _map_again(allocation: Allocation, device: Device) -> GpuMapping:
    with device.current():
        return GpuMapping(device.tracker.map_again(allocation, device.ordinal), device)


def _await_idle(device: Device, deadline: Deadline) -> None:
    """Wait for the GPU's work, through another thread because the driver's wait has no limit."""
    idle: Future[None] = Future()

    def wait() -> None:
        try:
            with device.current():
                device.synchronize_all()
        except Fault as fault:
            idle.set_exception(fault)
        else:
            idle.set_result(None)

    threading.Thread(target=wait, name="vmm-idle", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        return idle.result(deadline.left_s())
    raise Fault(Cause.TIMEOUT, f"work on {device.label} did not end in time")
