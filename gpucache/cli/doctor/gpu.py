"""The checks of the driver and of each visible GPU. `sharing` runs this module as a program."""

import contextlib
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

from gpucache import vmm
from gpucache.base.sizes import format_size
from gpucache.cli.doctor.outcome import Failed, NotRun
from gpucache.cuda.device import THREAD_STREAM, Device, open_labelled
from gpucache.errors import Error, Fault, Unavailable
from gpucache.memory.mappings import HostMapping, create_host

PINNED_BYTES = 256 << 20
LEAST_BYTES_PER_S = 5e9  # This is under half the rate of PCIe 3 with 16 lanes.
_COPIES = 5
_PROOF_BYTES = 32
_IMPORT_S = 60


def driver(required: bool) -> str:
    try:
        names = [f"{open_labelled(label).name} ({label})" for label in vmm.gpus()]
    except Unavailable as missing:
        if required:
            remedy = "install the driver, or give the container a GPU"
            raise Failed(f"{missing}; {remedy}") from None
        raise NotRun(str(missing)) from None
    return f"libcuda.so.1 shows {', '.join(names)}"


def pinning() -> str:
    for device in _devices():
        with _pinned(device):
            pass
    return f"pinned a segment of {format_size(PINNED_BYTES)}"


def sharing() -> str:
    for device in _devices():
        proof = secrets.token_bytes(_PROOF_BYTES)
        with _explained("a GPU tier needs it"), vmm.allocate(len(proof), device.label) as buffer:
            _copy(device, buffer.address, np.frombuffer(proof, np.uint8).ctypes.data, len(proof))
            command = [sys.executable, "-m", __name__]
            child = subprocess.run(
                command, input=buffer.ticket(), capture_output=True, timeout=_IMPORT_S
            )
        if child.stdout != proof:
            *_, why = ["it read other bytes", *child.stderr.decode(errors="replace").splitlines()]
            raise Failed(
                f"another process cannot import memory of {device.label}: {why}; check that "
                "nvidia-smi shows the compute mode Default, or use no GPU tier"
            )
    return "another process mapped GPU memory by ticket, and read the right bytes"


def pcie() -> str:
    found = []
    for device in _devices():
        with (
            _pinned(device) as host,
            _explained("free some of its memory"),
            vmm.allocate(PINNED_BYTES, device.label, handle_types=vmm.HandleType.NONE) as gpu,
        ):
            ends = (gpu.address, host.address)
            rates = [_rate(device, *ends), _rate(device, *reversed(ends))]
        found.append(
            f"{rates[0] / 1e9:.1f} GB/s to GPU {device.ordinal}, {rates[1] / 1e9:.1f} back"
        )
        if min(rates) < LEAST_BYTES_PER_S:
            raise Failed(
                f"only {found[-1]}; if it is idle, check the link's generation and width in "
                "nvidia-smi -q"
            )
    return "; ".join(found)


def _devices() -> list[Device]:
    try:
        return [open_labelled(label) for label in vmm.gpus()]
    except Unavailable:
        raise NotRun("it needs a GPU") from None


@contextlib.contextmanager
def _pinned(device: Device) -> Iterator[HostMapping]:
    with _explained("raise `ulimit -l`, or the container's memory limit"):
        fd, mapping = create_host(PINNED_BYTES, device)
    with open(fd, "rb"), contextlib.closing(mapping):
        yield mapping


@contextlib.contextmanager
def _explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except (Error, Fault, OSError, subprocess.TimeoutExpired) as why:
        raise Failed(f"{why}; {remedy}") from None


def _copy(device: Device, target: int, source: int, size_bytes: int) -> None:
    with device.current():
        device.copy(target, source, size_bytes, THREAD_STREAM)
        device.synchronize(THREAD_STREAM)


def _rate(device: Device, target: int, source: int) -> float:
    times_s = []
    for _ in range(_COPIES):
        began = time.perf_counter()
        _copy(device, target, source, PINNED_BYTES)
        times_s.append(time.perf_counter() - began)
    return PINNED_BYTES / statistics.median(times_s)


def _import_and_read() -> None:
    """Runs in the child of `sharing`: maps the ticket on stdin, and prints the memory's bytes."""
    proof = np.zeros(_PROOF_BYTES, np.uint8)
    with vmm.redeem(sys.stdin.buffer.read()) as buffer:
        _copy(open_labelled(buffer.gpu), proof.ctypes.data, buffer.address, len(proof))
    sys.stdout.buffer.write(proof.tobytes())


if __name__ == "__main__":
    _import_and_read()
