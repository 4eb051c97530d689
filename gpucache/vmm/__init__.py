"""GPU memory that the processes of one machine share, and that survives a checkpoint.

Any thread may call. `docs/client.md` has the rules, and `examples/shared_buffer.py` shows them
at work. The cache itself does not use this package.

This file is the public interface: it checks arguments, takes the lock, and turns faults into
`Unavailable`. Behind it, `sharing` keeps the process's mappings, and suspends and resumes them. A
`ticket` names an allocation and the socket of the process that made it. There, `creator` gives out
the allocation's FD and notes who holds it. `importer` is the other end of that socket.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from gpucache.base.deadline import Deadline
from gpucache.cuda import driver
from gpucache.cuda.allocations import Access, HandleType, Origin, tracker_for
from gpucache.cuda.device import Device, label_of, open_device, open_labelled, visible_gpus
from gpucache.errors import Fault, InvalidArgument, Unavailable
from gpucache.memory import mappings
from gpucache.vmm import ticket as vmm_ticket
from gpucache.vmm.sharing import Sharing

__all__ = [
    "Access",
    "Buffer",
    "HandleType",
    "Usage",
    "allocate",
    "blockers",
    "gpus",
    "import_fd",
    "redeem",
    "resume",
    "suspend",
    "usage",
]

_MAX_BYTES = 1 << 48
_MAX_TIMEOUT_S = 3600
_sharing = Sharing()


class Buffer:
    """One mapping of an allocation, from `allocate`, `redeem` or `import_fd`. Any thread may call.

    It lives until `close`, and keeps its address across every suspend. In a forked child it counts
    as closed. `torch.as_tensor(buffer, device="cuda")` views it as bytes.
    """

    def __init__(self, mapping: mappings.GpuMapping) -> None:
        self.address: int = mapping.address
        self.size_bytes: int = mapping.size_bytes
        self.gpu: str = mapping.device.label
        self.id: str = mapping.allocation.id.hex()  # It is the same in every process.
        self._mapping = mapping

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        with self._open("view"):
            data = (self.address, False)
            return {"shape": (self.size_bytes,), "typestr": "|u1", "data": data, "version": 3}

    def ticket(self) -> bytes:
        """Return a ticket for any number of `redeem` calls, while the creator has the memory.

        The ticket gives full access, so keep it as secret as a password.
        """
        with self._open("share") as sharing:
            return sharing.ticket(self._mapping).as_bytes()

    def ticket_fd(self) -> int:
        """Return the ticket as a sealed memfd, for code that passes FDs. The caller closes it."""
        with self._open("share") as sharing:
            return sharing.ticket(self._mapping).as_fd()

    def grant(self, gpu: int | str, access: Access = Access.READ_WRITE) -> None:
        """Set one GPU's access to this mapping. The other GPUs keep theirs."""
        if access not in list(Access):
            raise InvalidArgument(f"access must be a vmm.Access, not {access!r:.60}")
        with self._open("grant access to"), (device := self._mapping.device).current():
            grants = [(_device(gpu).ordinal, Access(access))]
            device.tracker.grant(self.address, self.size_bytes, grants)

    def close(self) -> None:
        """Unmap the buffer. No queued work may still touch it.

        If the creator closes it, its importers keep the memory but can no longer suspend.
        """
        with _locked("close GPU memory") as sharing:
            if self._is_open:
                sharing.close(self._mapping)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_open(self) -> bool:
        return self._mapping in _sharing.mapped.get(self._mapping.allocation, ())

    @contextlib.contextmanager
    def _open(self, verb: str) -> Iterator[Sharing]:
        with _running(f"{verb} GPU memory") as sharing:
            if not self._is_open:
                raise InvalidArgument("this buffer is closed, or was made before a fork")
            yield sharing


@dataclass(frozen=True, slots=True)
class Usage:
    """How much GPU memory this process has, its clients' included. An allocation counts once."""

    private_bytes: int
    created_bytes: int
    imported_bytes: int
    raw_bytes: int
    untracked_bytes: int
    carrier_bytes: int  # Carriers are host memory.
    suspended: bool


def gpus() -> list[str]:
    """Return the visible GPUs' UUIDs by ordinal. A `gpu` argument takes a UUID or an ordinal."""
    return list(visible_gpus())


def allocate(
    size_bytes: int, gpu: int | str = 0, *, handle_types: HandleType = HandleType.POSIX_FD
) -> Buffer:
    """Allocate zeroed memory, rounded up to the driver's granule.

    `POSIX_FD` memory can be shared, and `NONE` is private. Any other `handle_types` are passed to
    the driver, and once that succeeds, this process can never be suspended.
    """
    if not isinstance(handle_types, int) or not 0 <= handle_types < 1 << 31:
        raise InvalidArgument(f"handle_types must be a vmm.HandleType, not {handle_types!r:.60}")
    with _running(f"allocate {_size(size_bytes)} bytes") as sharing:
        return Buffer(sharing.add(mappings.create_gpu(size_bytes, _device(gpu), handle_types)))


def redeem(ticket: bytes | int, gpu: int | str | None = None, *, timeout: float = 10) -> Buffer:
    """Map the memory that a ticket or a ticket's FD names, by default for the GPU that it is on."""
    read, deadline = vmm_ticket.read(ticket), Deadline.after(_seconds(timeout))
    with _running("redeem the ticket") as sharing:
        device = _device(label_of(read.gpu) if gpu is None else gpu)
        return Buffer(sharing.redeem(read, device, deadline))


def import_fd(fd: int, size_bytes: int, gpu: int | str = 0) -> Buffer:
    """Map a CUDA POSIX handle, which stays the caller's. It blocks a suspend until closed."""
    if not isinstance(fd, int) or not 0 <= fd < 1 << 31:
        raise InvalidArgument(f"fd must be a file descriptor, not {fd!r:.60}")
    with _running(f"import FD {fd}") as sharing:
        return Buffer(sharing.add(mappings.import_gpu(fd, _size(size_bytes), _device(gpu), None)))


def usage() -> Usage:
    """Count the memory. After a driver call that may have half succeeded, raise `Unavailable`."""
    with _locked("count GPU memory") as sharing:
        backed = [e for e in tracker_for(driver.load()).allocations() if e.handle is not None]
        sizes = {
            f"{origin}_bytes": sum(each.size_bytes for each in backed if each.origin is origin)
            for origin in Origin
        }
        return Usage(**sizes, carrier_bytes=sharing.carrier_bytes, suspended=sharing.is_suspended)


def blockers(*, timeout: float = 10) -> list[str]:
    """Return what would stop `suspend`, other than an importer that does not suspend too."""
    with _running("look for blockers") as sharing:
        return sharing.blockers(Deadline.after(_seconds(timeout)))


def suspend(*, timeout: float = 60, checkpoint: bool = False) -> None:
    """Take all shared memory off the GPUs. Every process that shares with this one calls it too.

    Touch no buffer until `resume`. With `checkpoint`, the driver then takes the rest of the
    process off the GPUs, if it can. On failure, everything is put back.
    """
    with _locked("suspend") as sharing:
        if not sharing.is_suspended:
            sharing.suspend(_seconds(timeout), checkpoint)


def resume(*, timeout: float = 60) -> None:
    """Put every buffer back as it was. On failure nothing is lost, and it may be called again."""
    with _locked("resume") as sharing:
        sharing.resume(_seconds(timeout))


@contextlib.contextmanager
def _locked(doing: str) -> Iterator[Sharing]:
    with _sharing.lock:
        try:
            yield _sharing
        except (Fault, OSError) as trouble:
            raise Unavailable(f"cannot {doing}: {trouble}") from None


@contextlib.contextmanager
def _running(doing: str) -> Iterator[Sharing]:
    with _locked(doing) as sharing:
        sharing.check_running()
        yield sharing


def _device(gpu: object) -> Device:
    if isinstance(gpu, str):
        return open_labelled(gpu)
    if not isinstance(gpu, int) or not 0 <= gpu < 1 << 16:
        raise InvalidArgument(f"gpu must be an ordinal or a UUID from vmm.gpus(), not {gpu!r:.60}")
    return open_device(gpu)


def _size(size_bytes: object) -> int:
    if not isinstance(size_bytes, int) or not 0 < size_bytes <= _MAX_BYTES:
        raise InvalidArgument(f"size_bytes must be from 1 to 2**48, not {size_bytes!r:.60}")
    return size_bytes


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= _MAX_TIMEOUT_S:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {_MAX_TIMEOUT_S} seconds, not {timeout!r:.60}"
        )
    return timeout


def _after_fork() -> None:
    global _sharing
    _sharing.abandon()
    _sharing = Sharing()


os.register_at_fork(after_in_child=_after_fork)
