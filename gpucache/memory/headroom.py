"""Reads from /proc and the cgroups how much memory this process has and may take. Any thread."""

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# Each kind of hierarchy has its own names for the limit's file, for the usage's file, and for the
# lines of memory.stat that count what can be reclaimed.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}
_V1_NO_LIMIT_FROM = 1 << 62


@dataclass(frozen=True, slots=True, order=True)
class Headroom:
    """How much more memory may be taken, and in words, what sets that limit."""

    size_bytes: int
    source: str


def headroom(root: Path = Path("/")) -> Headroom:
    """Return the least that the machine and any of our cgroups allow. File cache counts as free."""
    available_kib = _table(root / "proc/meminfo")["MemAvailable:"]
    found = [Headroom(available_kib << 10, "the machine's available memory")]
    for kind, directory in _cgroup_directories(root):
        limit_file, usage_file, reclaimable = _FILES[kind]
        try:
            limit = int((directory / limit_file).read_text())
            usage = int((directory / usage_file).read_text())
        except (OSError, ValueError):  # This level has no memory controller, or its limit is "max".
            continue
        with contextlib.suppress(OSError):  # Some sandboxes give a limit but no statistics.
            stat = _table(directory / "memory.stat")
            usage -= sum(stat.get(name, 0) for name in reclaimable)
        found.append(Headroom(max(0, limit - max(0, usage)), f"the cgroup {directory}"))
    return min(found)


def cgroup_limit_bytes(root: Path = Path("/")) -> int | None:
    """Return the smallest limit on our cgroup or an ancestor, if there is one."""
    limits = []
    for kind, directory in _cgroup_directories(root):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((directory / _FILES[kind][0]).read_text()))
    return min((each for each in limits if each < _V1_NO_LIMIT_FROM), default=None)


def resident_bytes() -> int:
    """Return this process's resident memory, less the files that the kernel can read again."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
    memfd_kib = sum(int(each.split()[1]) for each in lines if each.startswith("RssShmem:"))
    return (resident - shared) * mmap.PAGESIZE + (memfd_kib << 10)


def _cgroup_directories(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield our memory cgroup and its ancestors, in each mounted hierarchy."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        mounts = (root / "proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    ours = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            ours["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        before, _, after = line.partition(" - ")
        (mounted, mount_point), (kind, *_, options) = before.split()[3:5], after.split()
        if kind not in ours or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        inside = ours[kind].relative_to(mounted).parts if ours[kind].is_relative_to(mounted) else ()
        for depth in range(len(inside) + 1):
            yield kind, root.joinpath(mount_point.lstrip("/"), *inside[:depth])


def _table(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
