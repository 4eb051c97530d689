"""Writes a file so that a crash leaves its old or its new contents. Any thread; it blocks."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

UNFINISHED = re.compile(r"\.gpucache-[0-9a-f]{32}")  # the name of a file that is being written
_STEP_BYTES = 4 << 20


def write_atomically(
    path: Path,
    data: bytes | memoryview,
    mode: int = 0o600,
    *,
    overwrite: bool = True,
    keep_access: bool = False,
    inherit_owner: bool = True,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Writes `path` whole or not at all, and durably. Makes its folder if that is missing.

    Without `overwrite`, a file that is there stays as it is, even one that another process made a
    moment ago. With `keep_access`, the new file takes the owner and mode of the one it replaces.
    With `inherit_owner`, what root makes goes to the owner of the folder that it is made in.
    `check` is called every few megabytes, and may raise to give the write up.
    """
    if make_directory(path.parent, 0o700) and inherit_owner:
        _inherit_owner(path.parent, path.parent.parent)
    temporary = path.with_name(f".gpucache-{secrets.token_hex(16)}")
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file, memoryview(data) as whole:
            os.fchmod(fd, mode)
            if inherit_owner:
                _inherit_owner(fd, path.parent)
            if keep_access:
                _copy_access(fd, path)
            for start in range(0, len(whole), _STEP_BYTES):
                file.write(whole[start : start + _STEP_BYTES])
                check()
            file.flush()
            os.fsync(fd)
            check()
        if overwrite:
            os.replace(temporary, path)
        else:
            with contextlib.suppress(FileExistsError):
                os.link(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(path.parent)


def make_directory(path: Path, mode: int = 0o777) -> bool:
    """Makes it and its parents durably. Returns whether it was missing."""
    if path.is_dir():
        return False
    if not path.parent.exists():
        make_directory(path.parent)
    path.mkdir(mode, exist_ok=True)
    _sync_directory(path.parent)
    return True


def _sync_directory(path: Path) -> None:
    """Makes the directory's entries durable, so that a power cut cannot undo a rename in it."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _copy_access(fd: int, original: Path) -> None:
    """The mode is copied only with the owner, since it could open the file to another group."""
    with contextlib.suppress(OSError):
        info = original.stat()
        os.fchown(fd, info.st_uid, info.st_gid)
        os.fchmod(fd, info.st_mode)


def _inherit_owner(made: Path | int, directory: Path) -> None:
    """What a command writes under sudo must be readable by the server's own user."""
    if os.geteuid() == 0 and (owner := directory.stat()).st_uid != 0:
        with contextlib.suppress(PermissionError):  # A container's root may lack CAP_CHOWN.
            os.chown(made, owner.st_uid, owner.st_gid)
