"""Moves shared GPU memory into carriers on the host for a suspend, and moves it back.

A carrier is anonymous pinned memory that holds one allocation's bytes.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gpucache.base.sizes import format_size
from gpucache.cuda import checkpoint
from gpucache.cuda.device import Device
from gpucache.errors import Cause, Fault
from gpucache.memory.mappings import GpuMapping, HostMapping

T = TypeVar("T")
_THREADS = 8
_POLL_S = 200e-6
_STREAM = 0


class Carriers:
    """The carriers of one suspend. One thread at a time calls, and every call blocks.

    The order is `move_to_host`, `take_checkpoint` if wanted, `move_to_gpu` and `free`. The last two
    also undo a failure of the first two. Nothing else may touch the allocations meanwhile: their
    importers have unmapped them, and their FDs are closed.
    """

    def __init__(self, kept: Sequence[GpuMapping], blank: Sequence[GpuMapping] = ()) -> None:
        """The bytes of `blank` mappings are not needed: they get no carrier and return zeroed."""
        self.checkpointed = False
        self.step_seconds: dict[str, float] = {}
        self._kept, self._blank = kept, blank
        self._devices = {each.device for each in (*kept, *blank)}
        self._carriers: dict[GpuMapping, HostMapping] = {}
        self._vacated: dict[GpuMapping, None] = {}  # The GPU has lost these mappings' bytes.
        self._give_up_at = 0.0

    def move_to_host(self, timeout_s: float) -> None:
        self._give_up_at = time.monotonic() + timeout_s
        with self._step("make_carriers"):
            in_parallel(self._make_carrier, self._kept)
        with self._step("copy_out"):
            for mapping, carrier in self._carriers.items():
                _copy(mapping.device, carrier.address, mapping.address, mapping.size_bytes)
            self._await_copies()
        with self._step("release"):
            self._vacate([*self._kept, *self._blank])

    def take_checkpoint(self, timeout_s: float, pinned: Iterable[HostMapping] = ()) -> None:
        """Checkpoint the process if the driver can.

        The `pinned` mappings are unpinned first, so that closing one needs no driver call.
        """
        if checkpoint.is_supported():
            with self._step("checkpoint"):
                in_parallel(HostMapping.unpin, [*self._carriers.values(), *pinned])
                self.checkpointed = True
                checkpoint.take(timeout_s)

    def move_to_gpu(self, timeout_s: float) -> None:
        """If this fails, the carriers still hold every byte, and it may be called again."""
        self._give_up_at = time.monotonic() + timeout_s
        if was_checkpointed := self.checkpointed:
            with self._step("restore"):
                checkpoint.restore()
            self.checkpointed = False
        try:
            self._refill()
        except Fault:
            # Memory that is partly restored cannot be used, so it is freed again.
            with contextlib.suppress(Fault):
                self._await_copies()
                self._vacate(list(self._vacated))
                if was_checkpointed:
                    self.take_checkpoint(timeout_s)
            raise
        self._vacated.clear()

    def free(self) -> None:
        """Free the carriers, after waiting for any copy that timed out and still touches them."""
        for device in self._devices:
            with contextlib.suppress(Fault), device.current():
                device.synchronize(_STREAM)
        carriers, self._carriers = list(self._carriers.values()), {}
        # A carrier is unmapped even if the driver fails to unpin it.
        with self._step("free_carriers"), contextlib.suppress(Fault):
            in_parallel(HostMapping.close, carriers)

    def _make_carrier(self, mapping: GpuMapping) -> None:
        self._check_time("making carriers")
        self._carriers[mapping] = carrier = HostMapping(None, mapping.size_bytes)
        carrier.prefault()
        carrier.pin_for(mapping.device)

    def _vacate(self, mappings: list[GpuMapping]) -> None:
        for mapping in mappings:
            self._vacated[mapping] = None
            with mapping.device.current():
                mapping.device.tracker.vacate(mapping.allocation)

    def _refill(self) -> None:
        carried = [each for each in self._vacated if each in self._carriers]
        with self._step("make_backing"):
            self._check_room()
            for mapping in self._vacated:
                with mapping.device.current():
                    mapping.device.tracker.refill(mapping.allocation)
                    if mapping not in self._carriers:
                        mapping.device.zero(mapping.address, mapping.size_bytes)
            in_parallel(lambda each: self._carriers[each].pin_for(each.device), carried)
        with self._step("copy_back"):
            for each in carried:
                _copy(each.device, each.address, self._carriers[each].address, each.size_bytes)
            if carried:
                self._await_copies()

    def _check_room(self) -> None:
        for device in self._devices:
            own = (each for each in self._vacated if each.device is device)
            needed = sum(each.size_bytes for each in own if each.allocation.handle is None)
            with device.current():
                free_bytes = device.free_bytes()
            if needed > free_bytes:
                raise Fault(
                    Cause.FULL,
                    f"{format_size(needed)} is needed on {device.label}, which has "
                    f"{format_size(free_bytes)} free; end what took its memory",
                )

    def _await_copies(self) -> None:
        for device in self._devices:
            with device.current():
                event = device.create_event()
                try:
                    device.record(event, _STREAM)
                    while not device.has_happened(event):
                        self._check_time(f"copying on {device.label}")
                        time.sleep(_POLL_S)
                finally:
                    device.destroy_event(event)

    def _check_time(self, doing: str) -> None:
        if time.monotonic() > self._give_up_at:
            raise Fault(Cause.TIMEOUT, f"time ran out while {doing}; give a longer timeout")

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except OSError as error:
            raise Fault(Cause.FULL, f"no host memory for a carrier: {error.strerror}") from None
        self.step_seconds[name] = time.perf_counter() - began


def in_parallel(work: Callable[[T], None], items: Iterable[T]) -> None:
    """Do `work` for every item on several threads, even if it fails for some.

    When this returns or raises, none of the work is still running.
    """
    try:
        with ThreadPoolExecutor(_THREADS, "gpucache-carry") as threads:
            outcomes = [threads.submit(work, each) for each in items]
    except RuntimeError as why:
        raise Fault(Cause.BUSY, f"there is no thread to carry with: {why}") from None
    for outcome in outcomes:
        outcome.result()


def _copy(device: Device, target: int, source: int, size_bytes: int) -> None:
    with device.current():
        device.copy(target, source, size_bytes, _STREAM)
