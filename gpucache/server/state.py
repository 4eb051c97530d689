"""The state directory, as its server keeps it. `docs/operating.md` lists its files."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from gpucache.errors import ConfigError
from gpucache.routing.membership import check_name
from gpucache.server.authority import Authority, why_out_of_date
from gpucache.transport.addresses import Address, StateDirectory
from gpucache.transport.tls import Credentials

STATE_FORMAT = "1"
_IDENTITY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class State(StateDirectory):
    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the directory if need be, and keep other servers out of it."""
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"another gpucache-server is using {self.path}; stop it, "
                    "or give another --state-dir"
                ) from None
            with self._explained():
                self._check_format()
            yield
        finally:
            os.close(lock)

    def make_authority(self) -> None:
        """Make the CA and the default client's credentials, where missing. The lock is held."""
        with self._explained():
            if not self._ca_file.exists():
                authority = Authority.create()
                # The CA goes last: a start that dies before then is still a first start.
                write_atomically(self.credentials_file(), authority.client_credentials("default"))
                write_atomically(self._ca_file, authority.to_pem())
            authority = self._authority()
            if not self.credentials_file().exists():
                write_atomically(self.credentials_file(), authority.client_credentials("default"))

    def own_credentials(self) -> Credentials:
        """The server's, under its own CA."""
        self.make_authority()
        path = self._ca_file.with_name("server.pem")
        with self._explained():
            write_atomically(path, self._authority().server_credentials())
        return Credentials.at(path)

    def issue(self, identity: str) -> Path:
        if not _IDENTITY.fullmatch(identity):
            raise ConfigError(
                f"an identity is up to 64 letters, digits and . _ @ -, not {identity!r:.80}"
            )
        return self._issue(
            self.credentials_file(identity), lambda ca: ca.client_credentials(identity)
        )

    def issue_shard(self, name: str) -> Path:
        """For a server on another machine, which then needs no copy of the CA's key."""
        check_name(name)
        return self._issue(self.shard_credentials_file(name), Authority.server_credentials)

    def shard_credentials_file(self, name: str) -> Path:
        return self.path / "shards" / f"{name}.pem"

    def _issue(self, path: Path, make: Callable[[Authority], bytes]) -> Path:
        with self._explained():
            if not self._ca_file.exists():
                raise ConfigError(
                    f"there is no CA in {self.path}; give the --state-dir of a server that has "
                    "started once with a CA of its own, or run gpucache credentials init"
                )
            self._check_format()
            if path.exists():
                raise ConfigError(f"{path} exists already; use it, or move it away")
            write_atomically(path, make(self._authority()))
        return path

    def announce(self, address: Address) -> None:
        local = Address(_WILDCARDS.get(address.host, address.host), address.port)
        with self._explained():
            write_atomically(self.address_file, f"{local}\n".encode(), 0o644)

    @property
    def _ca_file(self) -> Path:
        return self.path / "private" / "ca.pem"

    def _authority(self) -> Authority:
        try:
            authority = Authority.from_pem(self._ca_file.read_bytes())
        except (ValueError, TypeError):
            raise ConfigError(
                f"{self._ca_file} is not a CA's key and certificate; restore it, or delete it and "
                "issue all credentials again"
            ) from None
        if why := why_out_of_date(authority.certificate):
            raise ConfigError(
                f"{self._ca_file} {why}; set the clock, or delete it and "
                "issue all credentials again"
            )
        return authority

    def _check_format(self) -> None:
        path = self.path / "format"
        if not path.exists():
            write_atomically(path, f"{STATE_FORMAT}\n".encode(), 0o644)
        if (found := path.read_text(errors="replace").strip()) != STATE_FORMAT:
            raise ConfigError(
                f"{self.path} has format {found!r:.20}, and this release reads {STATE_FORMAT}; "
                "upgrade gpucache, or give another --state-dir"
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"cannot use the state directory {self.path}: {error.strerror}; "
                "give another --state-dir"
            ) from None


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
