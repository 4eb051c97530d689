"""The server's config as a file that may change. Any one thread at a time; calls block."""

import contextlib
from pathlib import Path
from typing import Any

from gpucache.errors import ConfigError
from gpucache.server import settings


class ConfigFile:
    """Loads the settings from a file and flags, and tells when the file has changed since.

    Worker threads call it in turn. A file that fails to load counts as read, so that its mistake is
    reported once. The contents are compared, since times would miss a link that was swapped.
    """

    def __init__(self, config: Path | None, **flags: Any) -> None:
        self._path = config
        self._flags = flags
        self._loaded = self._seen = b""
        self._seen_at = 0.0

    def load(self) -> settings.Settings:
        self._loaded = self._seen = self._read()
        return settings.load(self._path, **self._flags)

    def has_changed(self, now: float, settle_s: float) -> bool:
        """Whether the file has had the same new contents for `settle_s`.

        Half of a file may be a valid config that admits fewer identities, whose blocks would go.
        So a file that is being written does not count, nor does one that is empty or missing.
        """
        if (data := self._read()) != self._seen:
            self._seen, self._seen_at = data, now
        return bool(data) and data != self._loaded and now - self._seen_at >= settle_s

    def load_change(self) -> settings.Settings:
        """Load what `has_changed` has found, unless someone has begun to write again."""
        settled, loaded = self._seen, self.load()
        if not settled == self._loaded == self._read():
            self._loaded = b""
            raise ConfigError(f"{self._path} changed while it was read, and will be read again")
        return loaded

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            if self._path is not None and self._path.is_file():  # A pipe can be read only once.
                with self._path.open("rb") as file:
                    return file.read(settings.MAX_FILE_BYTES + 1)
        return b""
