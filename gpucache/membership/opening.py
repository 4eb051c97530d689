"""Picks the directory that a location names. Any thread."""

import importlib.util
import os

from gpucache.errors import ConfigError, InvalidArgument
from gpucache.membership.directory import ShardDirectory
from gpucache.membership.file import FileDirectory


def open_directory(location: str | os.PathLike[str]) -> ShardDirectory:
    """Take a snapshot file's path, or an `etcd://` or `kubernetes://` URL. Nothing is read yet."""
    text = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgument(f"a directory is a path or a URL, not {location!r:.60}")
    if text.startswith("etcd://"):
        from gpucache.membership.etcd import EtcdDirectory

        return EtcdDirectory(text)
    if text.startswith("kubernetes://"):
        if importlib.util.find_spec("lightkube") is None:
            raise ConfigError("a kubernetes:// URL needs: pip install 'gpucache[kubernetes]'")
        from gpucache.membership.kubernetes import KubernetesDirectory

        return KubernetesDirectory(text)
    if "://" in text:
        scheme = text.partition("://")[0]
        raise ConfigError(
            f"{scheme!r:.20} URLs are not known; give a path, or an etcd:// or kubernetes:// URL"
        )
    return FileDirectory(text)
