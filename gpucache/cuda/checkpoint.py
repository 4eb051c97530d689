"""The driver's checkpoint of this process, which takes even its contexts off the GPUs.

One thread at a time may call. Between `take` and `restore`, any other CUDA call in the process
waits.
"""

import os

from gpucache.cuda import driver
from gpucache.cuda.driver import CudaError, checked


def is_supported() -> bool:
    try:
        checked(driver.load().cuCheckpointProcessGetState, os.getpid())
    except (AttributeError, RuntimeError, CudaError):  # The bindings or the driver are too old.
        return False
    return True


def take(timeout_s: float) -> None:
    """Lock the process and checkpoint it. Call `restore` afterwards, even if this fails."""
    cu = driver.load()
    arguments = cu.CUcheckpointLockArgs()
    arguments.timeoutMs = max(1, int(timeout_s * 1000))  # With 0 the driver would wait for ever.
    checked(cu.cuCheckpointProcessLock, os.getpid(), arguments)
    checked(cu.cuCheckpointProcessCheckpoint, os.getpid(), None)


def restore() -> None:
    """Undo as much of `take` as was done. After a failure it may be called again."""
    cu, pid = driver.load(), os.getpid()
    states = cu.CUprocessState
    state = checked(cu.cuCheckpointProcessGetState, pid)
    if state == states.CU_PROCESS_STATE_CHECKPOINTED:
        checked(cu.cuCheckpointProcessRestore, pid, None)
    if state != states.CU_PROCESS_STATE_RUNNING:
        checked(cu.cuCheckpointProcessUnlock, pid, None)
