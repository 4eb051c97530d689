"""What this machine has, found without CUDA so that the main process holds no GPU memory."""

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

_CGROUP_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    uuid: str
    driver: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True, slots=True)
class Machine:
    gpu: Gpu | None
    cpu: str
    cores: int
    free_host_bytes: int
    boot_id: str  # runs with the same one were made on the same machine


def find_machine() -> Machine:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return Machine(
        find_gpu(),
        cpu[1] if cpu else platform.machine(),
        len(os.sched_getaffinity(0)),
        _free_host_bytes(),
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
    )


def find_gpu() -> Gpu | None:
    """The first visible GPU, which is the one that vLLM takes."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = "--query-gpu=name,uuid,driver_version,memory.total,memory.free"
    command = ["nvidia-smi", f"--id={first}", query, "--format=csv,noheader,nounits"]
    try:
        line = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        name, uuid, driver, total_mib, free_mib = line.strip().split(", ")
        return Gpu(name, uuid, driver, int(total_mib) << 20, int(free_mib) << 20)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def _free_host_bytes() -> int:
    available_kib = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return min([int(available_kib) << 10, *(int(each) for each in limits if each.isdecimal())])
