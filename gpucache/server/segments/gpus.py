"""The server's GPUs: opened at the start, and watched for status. Trio thread."""

import contextlib
import resource
from collections.abc import Sequence

import trio

from gpucache.base.sizes import format_size
from gpucache.cuda.device import Device, open_device, open_labelled
from gpucache.errors import ConfigError, Error, Fault, Unavailable
from gpucache.memory.budget import MemoryBudget, max_blocks
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.store.types import HOST, MAX_GPUS, MAX_SEGMENTS, TierId, TierSize
from gpucache.transport.wire.status import GpuStatus

_WATCH_EVERY_S = 1.0


def open_gpus(labels: Sequence[str], size_bytes: int) -> dict[TierId, Device]:
    """Returns each GPU tier's device. With no label, the first visible GPU is used."""
    if labels and not size_bytes:
        raise ConfigError("--gpus needs --gpu-memory, the room on each of them")
    if len(set(labels)) < len(labels) or len(labels) > MAX_GPUS:
        raise ConfigError(f"--gpus takes up to {MAX_GPUS} GPUs, each named once")
    if not size_bytes:
        return {}
    try:
        devices = [open_labelled(each) for each in labels] or [open_device(0)]
    except Unavailable as missing:
        raise Unavailable(f"{missing}; run where there is one, or without --gpu-memory") from None
    for device in devices:
        with device.current():
            free_bytes, least_bytes = device.free_bytes(), device.granule_bytes
        if not least_bytes <= size_bytes <= free_bytes:
            raise ConfigError(
                f"GPU memory of {format_size(size_bytes)} does not fit {device.name} "
                f"({device.label}); give --gpu-memory from {format_size(least_bytes)} to the "
                f"{format_size(free_bytes)} free"
            )
    return {TierId("gpu", number): device for number, device in enumerate(devices)}


def tier_sizes(budget: MemoryBudget, devices: dict[TierId, Device]) -> dict[TierId, TierSize]:
    host, gpus = budget.limits["host"], budget.limits["gpu"]
    # Connections may take three quarters of the FDs.
    segments = min(MAX_SEGMENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    sizes = {HOST: TierSize(host, max_blocks(host), max_segments=segments)}
    for name, device in devices.items():
        room, granule = gpus // len(devices), device.granule_bytes
        sizes[name] = TierSize(room - room % granule, max_blocks(gpus) // len(devices), granule)
    return sizes


class GpuWatch:
    """Asks the driver for each GPU's memory in the background, so that status never waits for it.

    Only the trio thread calls it. A GPU for which the driver fails has no figures until the next
    try.
    """

    def __init__(self, segment_memory: SegmentMemory) -> None:
        self._memory = segment_memory
        self._figures: dict[Device, tuple[int, int]] = {}

    async def run(self) -> None:
        while self._memory.devices:
            self._figures = {}
            while not self._memory.driver_is_off:
                self._figures = await self._memory.call_driver(self._ask)
                await trio.sleep(_WATCH_EVERY_S)
            await trio.sleep(_WATCH_EVERY_S)

    def describe(self) -> list[GpuStatus]:
        """A figure is None while the server is suspended, or where the driver gave none."""
        figures = {} if self._memory.driver_is_off else self._figures
        return [
            GpuStatus(
                tier=str(name),
                uuid=device.label,
                name=device.name,
                total_bytes=device.total_bytes,
                free_bytes=figures.get(device, (None, None))[0],
                tracked_bytes=figures.get(device, (None, None))[1],
            )
            for name, device in self._memory.devices.items()
        ]

    def _ask(self) -> dict[Device, tuple[int, int]]:
        figures = {}
        for device in self._memory.devices.values():
            with contextlib.suppress(Fault, Error), device.current():
                own = (e for e in device.tracker.allocations() if e.ordinal == device.ordinal)
                figures[device] = device.free_bytes(), sum(each.size_bytes for each in own)
        return figures
