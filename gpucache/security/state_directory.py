"""The files in a server's state directory, and the locks on them. Calls block on the disk."""

import contextlib
import datetime
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpucache.base.files import make_directory, write_atomically
from gpucache.errors import ConfigError
from gpucache.membership.snapshot import check_name
from gpucache.security.authority import OWN_SERVER_LIFETIME, Authority, why_out_of_date
from gpucache.security.revocations import Issued, Revocations
from gpucache.transport.addresses import Address, StateDirectory
from gpucache.transport.control.tls import Credentials

STATE_FORMAT = "1"
_IDENTITY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class State(StateDirectory):
    """A state directory as its server and the `credentials` command change it.

    The object holds only the path, so any thread or process may use one. `locked` keeps a second
    server out, and `changing` lets one writer of credentials in at a time. Each file is replaced
    atomically, and files are written in an order that lets an interrupted task be run again. A
    directory that cannot be used raises `ConfigError`.
    """

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the directory if need be, and keep other servers out of it."""
        with self._explained():
            make_directory(self.path)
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

    @contextlib.contextmanager
    def changing(self, *, may_wait: bool = True) -> Iterator[None]:
        """Hold the lock for writing credentials and lists, which commands share with the server."""
        with self._explained():
            self._check_format()
            directory = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(directory, fcntl.LOCK_EX | (0 if may_wait else fcntl.LOCK_NB))
                yield
            except BlockingIOError:
                raise ConfigError(f"a command is changing {self.path}; try again") from None
            finally:
                os.close(directory)

    def make_authority(self) -> None:
        """Make the CA and the default credentials, if missing. The caller is in `locked`."""
        with self.changing():
            is_first = not self.ca_file.exists()
            authority = Authority.create() if is_first else self.authority()
            if is_first or not self.credentials_file().exists():
                self.write_client(authority, "default")
            if not self.revocations_file.exists():
                self.write_revocations(Revocations())
            # The CA is written last, so that an interrupted first start is repeated in full.
            if is_first:
                write_atomically(self.ca_file, authority.to_pem())

    def own_credentials(self) -> Credentials:
        """Issue the server's credentials under its own CA, and make that CA if there is none."""
        self.make_authority()
        return self.renew_own_credentials()

    def renew_own_credentials(self) -> Credentials:
        self.require_authority()  # Making a new CA here would lock every client out.
        with self.changing():
            pem = self.authority().server_credentials(OWN_SERVER_LIFETIME)
            write_atomically(self.server_file, pem)
        return Credentials.at(self.server_file)

    def issue(self, identity: str, lifetime: datetime.timedelta | None = None) -> Path:
        check_identity(identity)
        with self._issuing(path := self.credentials_file(identity)) as authority:
            self.write_client(authority, identity, lifetime)
        return path

    def issue_shard(self, name: str) -> Path:
        """Issue credentials for a server elsewhere, which then needs no copy of the CA's key."""
        check_name(name)
        with self._issuing(path := self.shard_credentials_file(name)) as authority:
            write_atomically(path, authority.member_credentials(name))
        return path

    @contextlib.contextmanager
    def _issuing(self, path: Path) -> Iterator[Authority]:
        self.require_authority()
        with self.changing():
            if path.exists():
                raise ConfigError(
                    f"{path} exists already; use it, or replace it with gpucache credentials renew"
                )
            yield self.authority()

    def write_client(
        self, authority: Authority, identity: str, lifetime: datetime.timedelta | None = None
    ) -> None:
        """Issue and store a client's credentials. The caller is in `changing`.

        The key is recorded before its file is written, so that every key can be revoked.
        """
        pem = authority.client_credentials(identity, lifetime)
        issued = Issued.read(self.issued_file, missing_ok=True)
        write_atomically(self.issued_file, issued.adding(pem).to_json())
        write_atomically(self.credentials_file(identity), pem)

    def revoke(self, more: Revocations, *, may_wait: bool = True) -> Revocations:
        """Add to the stored revocations, and return all of them."""
        with self._explained():
            make_directory(self.path)
        with self.changing(may_wait=may_wait):
            before = Revocations.read(self.revocations_file, missing_ok=True)
            if (after := before | more) != before:
                self.write_revocations(after)
        return after

    def write_revocations(self, revocations: Revocations) -> None:
        write_atomically(self.revocations_file, revocations.to_json(), 0o644)

    def announce(self, address: Address) -> None:
        """Write the address at which clients on this machine reach the server."""
        local = Address(_WILDCARDS.get(address.host, address.host), address.port)
        with self._explained():
            write_atomically(self.address_file, f"{local}\n".encode(), 0o644)

    def shard_credentials_file(self, name: str) -> Path:
        return self.path / "shards" / f"{name}.pem"

    @property
    def ca_file(self) -> Path:
        return self.path / "private" / "ca.pem"

    @property
    def server_file(self) -> Path:
        return self.path / "private" / "server.pem"

    @property
    def issued_file(self) -> Path:
        return self.path / "private" / "issued.json"

    @property
    def revocations_file(self) -> Path:
        return self.path / "revoked.json"

    def require_authority(self) -> None:
        if not os.path.exists(self.ca_file):
            raise ConfigError(
                f"there is no CA in {self.path}; give the --state-dir of a server that has "
                "started once with a CA of its own, or run gpucache credentials init"
            )

    def authority(self, *, out_of_date_ok: bool = False) -> Authority:
        try:
            with self._explained():
                authority = Authority.from_pem(self.ca_file.read_bytes())
        except (ValueError, TypeError):
            raise ConfigError(
                f"{self.ca_file} is not a CA's key and certificate; restore it, or delete it and "
                "issue all credentials again"
            ) from None
        if (why := why_out_of_date(authority.certificate)) and not out_of_date_ok:
            raise ConfigError(
                f"{self.ca_file} {why}; set the clock, or run gpucache credentials rotate"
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


def check_identity(identity: str) -> None:
    if not _IDENTITY.fullmatch(identity):
        raise ConfigError(
            f"an identity is up to 64 letters, digits and . _ @ -, not {identity!r:.80}"
        )
