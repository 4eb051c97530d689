"""What a NIXL process needs of this machine, and the environment that it gets. Any thread."""

import os
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

from gpucache.base.sizes import format_size
from gpucache.errors import Unavailable
from gpucache.transport.rdma.agent import find_library

CARDS, CARD_FILES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
# Left to itself, UCX would also listen by TCP on every interface, with no authentication.
_CARDS_ONLY = "ib"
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


def environment_for(devices: Sequence[str]) -> dict[str, str]:
    """Raises `Unavailable` with the cure, unless NIXL is installed and has a transport to use."""
    find_library()
    if "UCX_TLS" not in os.environ:
        _check_cards(devices)
    own = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    chosen = {"UCX_NET_DEVICES": ",".join(devices)} if devices else {}
    transports = own.get("UCX_TLS", _CARDS_ONLY)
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


def _check_cards(devices: Sequence[str]) -> None:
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
