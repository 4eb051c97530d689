"""Linux calls and constants that the standard library may lack. Any thread.

A Python that was built against old headers lacks them, and conda's Pythons are built that way.
"""

import ctypes
import fcntl
import os

O_PATH = 0o10000000
SEAL_SEAL, SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 1, 2, 4, 8
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


def memfd(name: str) -> int:
    """Returns the FD of a new, empty memory file that can be sealed."""
    return checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal(fd: int, seals: int) -> None:
    fcntl.fcntl(fd, _F_ADD_SEALS, seals)


def is_sealed(fd: int, seals: int) -> bool:
    return fcntl.fcntl(fd, _F_GET_SEALS) & seals == seals


def pidfd(pid: int) -> int:
    return syscall(_SYS_PIDFD_OPEN, pid, 0)


def syscall(number: int, *arguments: int) -> int:
    return checked(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def checked(result: int) -> int:
    """Returns the result of a call into libc, or raises its errno as an OSError."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
