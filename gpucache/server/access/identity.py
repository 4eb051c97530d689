"""The server's own certificate and its TLS context."""

import datetime
from pathlib import Path

from cryptography import x509

from gpucache.security.authority import check_can_serve, lifetime_of
from gpucache.security.state_directory import State
from gpucache.transport.control.tls import Credentials


class ServerIdentity:
    """The credentials that the server shows, as their files last had them.

    With no `path`, the state directory's CA issues them, and they are renewed before they expire.
    One worker thread at a time calls `refresh`, while the trio thread reads `context`. After a
    failed refresh, the earlier context stays in use.
    """

    def __init__(self, state: State, path: Path | None) -> None:
        self._state = state
        self._is_own = path is None
        self._credentials = Credentials.at(path) if path else state.own_credentials()
        self._load(self._credentials.read())

    def refresh(self) -> bool:
        """Reads the files again, and returns whether `context` has changed."""
        if self._is_own and self._is_due():
            self._state.renew_own_credentials()
        if (files := self._credentials.read()) == self._files:
            return False
        self._load(files)
        return True

    @property
    def expires(self) -> str | None:
        return self._certificate.not_valid_after_utc.isoformat() if self._certificate else None

    def _is_due(self) -> bool:
        if (certificate := self._certificate) is None:
            return True
        left = certificate.not_valid_after_utc - datetime.datetime.now(datetime.UTC)
        return left < lifetime_of(certificate) / 3

    def _load(self, files: tuple[bytes, ...]) -> None:
        check_can_serve(self._credentials)
        self.context, self._files = self._credentials.context(server_side=True), files
        try:
            self._certificate: x509.Certificate | None = x509.load_pem_x509_certificate(files[0])
        except ValueError:  # OpenSSL reads some forms that this library does not.
            self._certificate = None
