"""Tries NIXL on this machine, and says what is missing if it does not work. Any thread."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.errors import Fault, Unavailable
from gpucache.memory.spans import array_at
from gpucache.transport.rdma.environment import locking_advice
from gpucache.transport.rdma.process import NixlProcess
from gpucache.transport.rdma.regions import Regions, scratch_region

START_S = 120.0
TRIAL_BYTES = 16 << 20  # This is above the limit on locked memory that most systems begin with.
SOURCE, TARGET = -1, -2  # No segment has these ids.


def await_start(process: NixlProcess) -> None:
    """Raises `Unavailable` unless a new process starts, and can register `SOURCE`."""
    by = Deadline.after(START_S)
    try:
        by.wait(process.drop(SOURCE))
    except Fault as fault:
        cure = "check UCX_TLS, UCX_NET_DEVICES and rdma.devices"
        raise Unavailable(f"NIXL does not start: {fault}; {cure}") from None
    try:
        by.wait(process.register(SOURCE))
    except Fault as fault:
        raise Unavailable(f"NIXL cannot register memory: {fault}{locking_advice()}") from None


@contextlib.contextmanager
def running(environment: Mapping[str, str], regions: Regions) -> Iterator[NixlProcess]:
    process = NixlProcess(environment, regions)
    try:
        yield process
    finally:
        process.kill()
        process.ended.result()


def try_transfer(environment: Mapping[str, str]) -> frozenset[str]:
    """Read between two processes. Return the transports that UCX chose, or raise `Unavailable`."""
    regions, by = Regions(), Deadline.after(START_S)
    with contextlib.ExitStack() as stack:
        source, target = (
            stack.enter_context(scratch_region(n, TRIAL_BYTES)) for n in (SOURCE, TARGET)
        )
        regions.add(source)
        regions.add(target)
        sent, found = (array_at(each.address, TRIAL_BYTES) for each in (source, target))
        sent[:] = np.random.default_rng().integers(256, size=TRIAL_BYTES, dtype=np.uint8)
        with running(environment, regions) as holder, running(environment, regions) as reader:
            await_start(holder)
            try:
                there = by.wait(holder.register(SOURCE))
                by.wait(reader.learn(there.key))
                run = [[by.wait(reader.register(TARGET)).address, there.address, TRIAL_BYTES]]
                by.wait(*reader.read(holder.name, np.array(run), on_gpu=False))
            except Fault as fault:
                raise Unavailable(f"a read within this machine failed: {fault}") from None
        if not np.array_equal(sent, found):
            raise Unavailable("a read within this machine gave wrong bytes; do not use RDMA here")
    return reader.transports
