"""The one durable write. Any thread."""

import contextlib
import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(0o700)
        _inherit_owner(path.parent, path.parent.parent)
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            _inherit_owner(fd, path.parent)
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(directory)  # or a power cut could undo a revocation
    finally:
        os.close(directory)


def _inherit_owner(made: Path | int, directory: Path) -> None:
    """What a command writes under sudo must be readable by the server's own user."""
    if os.geteuid() == 0 and (owner := directory.stat()).st_uid != 0:
        with contextlib.suppress(PermissionError):  # a container's root may lack CAP_CHOWN
            os.chown(made, owner.st_uid, owner.st_gid)
