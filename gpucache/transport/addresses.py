"""Where a server is: its TCP address, its unix socket and its state directory. Any thread."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpucache.base import linux
from gpucache.errors import ConfigError

_IPV6 = re.compile(r"[0-9A-Fa-f:.]{2,45}(%\w{1,15})?", re.ASCII)
_LABEL = re.compile(r"[\w-]{1,63}", re.ASCII)
_PORT = re.compile(r"[0-9]{1,5}")
_MAX_UNIX_PATH_BYTES = 107


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a TCP port. An IPv6 host is kept without its brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
            valid = _IPV6.fullmatch(host) is not None
        else:
            valid = all(map(_LABEL.fullmatch, host.removesuffix(".").split(".")))
        if not (valid and _PORT.fullmatch(port) and int(port) < 1 << 16):
            raise ConfigError(f"{text!r:.80} is not an address; write HOST:PORT or [IPV6]:PORT")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class StateDirectory:
    """The part of a server's state directory that clients on its machine read."""

    path: Path

    @classmethod
    def default(cls) -> "StateDirectory":
        if named := os.environ.get("GPUCACHE_STATE_DIR"):
            return cls(Path(os.path.expanduser(named)))
        base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return cls(Path(base, "gpucache"))

    @property
    def address_file(self) -> Path:
        return self.path / "address"

    def credentials_file(self, identity: str = "default") -> Path:
        return self.path / "credentials" / f"{identity}.pem"

    def address(self) -> Address:
        """Read the address at which the server listens, or last listened."""
        try:
            return Address.parse(self.address_file.read_text(errors="replace"))
        except OSError as error:
            raise ConfigError(
                f"no server address: cannot read {self.address_file} ({error.strerror}); start "
                "gpucache-server, or set GPUCACHE_ADDRESS and GPUCACHE_CREDENTIALS"
            ) from None


@contextlib.contextmanager
def bindable(path: Path) -> Iterator[str]:
    """Yield a name for `path` that fits in a unix socket's address, valid inside the block."""
    if len(os.fsencode(path)) <= _MAX_UNIX_PATH_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, linux.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
