"""Stamps the files of a checkpoint or an adapter without reading them. Any thread may call."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass
from typing import Any

# Offline, vLLM swaps a hub name for the path of its snapshot.
_SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")
# These read the files that `--model` names. Others make weights up, or copy a live engine's.
_FILE_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "mistral", "pt"}


@dataclass(frozen=True, slots=True)
class Files:
    """A folder's files as they were when they were looked at."""

    digest: bytes  # of their names, sizes and modification times
    changed_ns: int


def files_at(path: str, prefix: str = "") -> Files | None:
    """The files whose names begin with `prefix`, or None if there are none that can be read."""
    path = os.path.expanduser(path)
    with contextlib.suppress(OSError, ValueError):
        if names := sorted(name for name in os.listdir(path) if name.startswith(prefix)):
            paths = [os.path.join(path, name) for name in names]
            files = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, paths)]
            # A symbolic link that points at other files is a change too, which only lstat sees.
            changes = [stat(each) for each in (path, *paths) for stat in (os.stat, os.lstat)]
            digest = hashlib.sha256(repr((names, files)).encode()).digest()
            return Files(digest, max(each.st_ctime_ns for each in changes))
    return None


def hub_commit(config: Any) -> tuple[str, str] | None:
    """The hub's name and commit of the weights that vLLM loaded, if it loaded them from there."""
    model = config.model_config
    if not _loads_its_files(config):
        return None
    if snapshot := _SNAPSHOT.search(model.model):
        return snapshot["name"].replace("--", "/"), snapshot["commit"]
    commit = getattr(model.revision, "resolved", None)  # A revision that is plain text has none.
    return commit and (model.model, commit)


def checkpoint_stamp(config: Any) -> str | None:
    """Identifies what vLLM loaded at its start, or is None if nothing can."""
    if config.load_config.load_format == "dummy":
        return f"dummy {config.model_config.seed}"
    if hub := hub_commit(config):
        return hub[1]
    files = files_at(config.model_config.model) if _loads_its_files(config) else None
    started_ns = int(config.instance_id)  # This is the time at which vLLM made its config.
    return files.digest.hex() if files and files.changed_ns < started_ns else None


def _loads_its_files(config: Any) -> bool:
    return config.load_config.load_format in _FILE_FORMATS and not config.model_config.model_weights
