"""What a NIXL process needs of this machine, and the environment that it gets. Any thread."""

import os
import re
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

from gpucache.base.sizes import format_size
from gpucache.errors import Unavailable
from gpucache.transport.rdma.agent import find_library

CARDS, CARD_FILES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
OWN_STATUS = Path("/proc/self/status")
# Left to itself, UCX would also listen by TCP on every interface, with no authentication.
_CARDS_ONLY = "ib"
_MAY_USE_CARDS = re.compile(r"^\^|\b(all|ib|rc|ud|dc|srd)")
_CAP_IPC_LOCK = 14
_GPU_MEMORY = "cuda_copy"  # Beside a GPU, NIXL refuses a list of transports that lacks this.
# Another member can read the whole process, so it gets no variable that may hold a secret.
_PASSED_ON = ("CUDA_", "IBV_", "LD_", "MLX", "NIXL_", "PATH", "PYTHON", "RDMAV_", "UCX_")
_FIXED = {
    "UCX_RCACHE_ENABLE": "n",  # With the cache, a key still works after its memory is deregistered.
    "UCX_PROTO_INFO": "y",  # UCX then prints which transport it chose, which NIXL does not tell.
    "UCX_HANDLE_ERRORS": "none",
    "UCX_LOG_FILE": "stdout",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "OPENBLAS_NUM_THREADS": "1",
}


def environment_for(devices: Sequence[str], locked_bytes: int = 0) -> dict[str, str]:
    """Raises `Unavailable` with the cure, unless NIXL is installed and has a transport to use.

    A card needs leave to lock `locked_bytes`.
    """
    find_library()
    own = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    transports = own.get("UCX_TLS") or _CARDS_ONLY
    if _MAY_USE_CARDS.search(transports):
        # With only ports named, UCX has no interface to listen on by TCP, whatever UCX_TLS says.
        ports = ",".join(_active_ports(devices))
        if own.get("UCX_NET_DEVICES", "all") in ("", "all"):
            own["UCX_NET_DEVICES"] = ports
        _check_locking(locked_bytes)
    chosen = {"UCX_NET_DEVICES": ",".join(devices)} if devices else {}
    if not transports.startswith("^") and not {"all", _GPU_MEMORY} & set(transports.split(",")):
        transports += f",{_GPU_MEMORY}"
    derived = {"UCX_TLS": transports, "PYTHONPATH": os.pathsep.join(sys.path)}
    return own | chosen | derived | _FIXED


def locking_advice() -> str:
    """What to add to a failure to register memory."""
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if most == resource.RLIM_INFINITY:
        return ""
    return (
        f"; locked memory is limited to {format_size(most)}, so set ulimit -l unlimited or "
        "LimitMEMLOCK=infinity, or give the container IPC_LOCK"
    )


def _check_locking(size_bytes: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = OWN_STATUS.read_text().partition("CapEff:")[2].split()[0]
    if 0 <= most < size_bytes and not int(capabilities, 16) >> _CAP_IPC_LOCK & 1:
        raise Unavailable(f"RDMA must lock {format_size(size_bytes)}{locking_advice()}")


def _active_ports(devices: Sequence[str]) -> list[str]:
    """Raises `Unavailable` unless there are some, and `devices` are among them."""
    states = {
        f"{path.parents[2].name}:{path.parent.name}": path.read_text()
        for path in sorted(CARDS.glob("*/ports/*/state"))
    }
    active = [name for name, state in states.items() if "ACTIVE" in state]
    instead = "or set UCX_TLS=tcp to run NIXL over TCP"
    if not states:
        raise Unavailable(f"this machine has no RDMA device; load its card's driver, {instead}")
    if not active:
        raise Unavailable(
            f"no port of an RDMA device is active ({', '.join(states)}); bring one up"
        )
    if wrong := [each for each in devices if each not in active]:
        raise Unavailable(
            f"{wrong[0]!r:.80} is no active port of an RDMA device; name some of "
            f"{', '.join(active)} in rdma.devices"
        )
    if not any(os.access(each, os.R_OK | os.W_OK) for each in CARD_FILES.glob("uverbs*")):
        raise Unavailable(
            f"this process can open no RDMA device in {CARD_FILES}; load ib_uverbs, and pass "
            "that directory to the container"
        )
    return active
