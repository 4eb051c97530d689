"""Writes a file so that a crash leaves its old or its new contents. Any thread; it blocks."""

import contextlib
import os
import tempfile
from pathlib import Path


def write_atomically(
    path: Path,
    data: bytes,
    mode: int = 0o600,
    *,
    overwrite: bool = True,
    keep_access: bool = False,
    inherit_owner: bool = True,
) -> None:
    """Writes `path` whole or not at all, and durably. Makes its folder if that is missing.

    Without `overwrite`, a file that is there stays as it is, even one that another process made a
    moment ago. With `keep_access`, the new file takes the owner and mode of the one it replaces.
    With `inherit_owner`, what root makes goes to the owner of the folder that it is made in.
    """
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(0o700)
        if inherit_owner:
            _inherit_owner(path.parent, path.parent.parent)
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            if inherit_owner:
                _inherit_owner(fd, path.parent)
            if keep_access:
                _copy_access(fd, path)
            file.write(data)
            file.flush()
            os.fsync(fd)
        if overwrite:
            os.replace(temporary, path)
        else:
            with contextlib.suppress(FileExistsError):
                os.link(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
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
