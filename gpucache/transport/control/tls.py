"""Mutual TLS 1.3 for the control connection, on both ends. It reads files, but no socket."""

import contextlib
import logging
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpucache.errors import AuthenticationError, ConfigError

# gpucache's CA signs this name for shards alone, so a client that trusts it may dial any address.
OWN_CA_ORGANIZATION = "gpucache"
SHARD_NAME = "shard.gpucache.invalid"
MAX_PEM_BYTES = 4 << 20
_OTHER_NAME_CODES = (62, 64)  # OpenSSL's, for a certificate that lacks the host's name or its IP
_NAME_HINT = "if it is the right server, set GPUCACHE_SERVER_NAME to a name in its certificate"
_SERVER_NAME = re.compile(
    r"[a-z][a-z0-9+.-]*://[!-~]{1,2048}|[\w:-]{1,63}(\.[\w-]{1,63}){0,30}", re.A
)


@dataclass(frozen=True, slots=True)
class Credentials:
    """The paths of a PEM key, its certificate and the trusted CAs, which may all be one file."""

    key: Path
    certificate: Path
    ca: Path

    @classmethod
    def at(cls, path: Path) -> "Credentials":
        """Take one PEM file with all three, or a directory laid out as a Kubernetes TLS secret."""
        if path.is_dir():
            return cls(path / "tls.key", path / "tls.crt", path / "ca.crt")
        return cls(path, path, path)

    def read(self) -> tuple[bytes, ...]:
        """Read the files, to tell whether they changed. Their times would miss a swapped link."""
        return tuple(map(read_pem, dict.fromkeys((self.certificate, self.key, self.ca))))

    def context(self, *, server_side: bool) -> ssl.SSLContext:
        before = self.read()
        try:
            return self._load(server_side)
        except AuthenticationError:
            if self.read() == before:
                raise
        return self._load(server_side)  # The files were renewed while they were being loaded.

    def _load(self, server_side: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(
            ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT
        )
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        if server_side:
            context.num_tickets = 0
        if self.ca != self.certificate:  # cert-manager's ca.crt may be an intermediate CA.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            context.load_cert_chain(self.certificate, self.key, password=b"")
        except OSError:
            raise AuthenticationError(
                f"{self.key} is not an unencrypted PEM key that matches the first certificate "
                f"in {self.certificate}; issue new credentials"
            ) from None
        with contextlib.suppress(OSError):
            context.load_verify_locations(self.ca)
        if not context.get_ca_certs():
            raise AuthenticationError(f"{self.ca} holds no CA certificate; add the CA's to it")
        return context


def read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PEM_BYTES + 1)
    except OSError as error:
        raise AuthenticationError(f"cannot read the credentials {path}: {error.strerror}") from None
    if len(data) > MAX_PEM_BYTES:
        raise AuthenticationError(f"{path} is over {MAX_PEM_BYTES >> 20} MiB; is it a PEM file?")
    return data


class ClientTls:
    """Makes a client's TLS sessions. Any thread may call.

    Each session uses the credentials as they are on disk at that moment. If they have become
    unusable, it uses the last good ones and logs one warning. `server_name` is a DNS name or a URI
    that servers' certificates must carry in place of the host that is dialled.
    """

    def __init__(self, credentials: Credentials, server_name: str | None = None) -> None:
        if server_name is not None and not _SERVER_NAME.fullmatch(server_name):
            raise ConfigError(
                f"the server name {server_name!a:.80} is neither a DNS name nor a URI; "
                "correct GPUCACHE_SERVER_NAME"
            )
        self._credentials = credentials
        self._server_name = server_name
        self._last_warning = ""
        self._loaded = credentials.read(), self._load()

    def session(self, host: str) -> "TlsSession":
        try:
            if (files := self._credentials.read()) != self._loaded[0]:
                self._loaded, self._last_warning = (files, self._load()), ""
        except AuthenticationError as error:
            if str(error) != self._last_warning:
                self._last_warning = str(error)
                logging.getLogger("gpucache").warning("keeping the earlier credentials: %s", error)
        _, context = self._loaded
        return TlsSession(context, self._server_name or _expected_name(context, host))

    def _load(self) -> ssl.SSLContext:
        context = self._credentials.context(server_side=False)
        context.check_hostname = not _is_uri(self._server_name)  # `TlsSession` checks a URI.
        return context


def _is_uri(name: str | None) -> bool:
    return name is not None and "://" in name


def _expected_name(context: ssl.SSLContext, host: str) -> str:
    """The name that the server's certificate must carry."""
    authorities: list[Any] = context.get_ca_certs()
    ours = (("organizationName", OWN_CA_ORGANIZATION),)
    return SHARD_NAME if all(ours in each["subject"] for each in authorities) else host


_RECORD_BYTES = 16 << 10


def _pieces(data: bytes) -> list[bytes]:
    """OpenSSL's buffers never shrink, so they get a record at a time. No data is one piece."""
    return [data[at : at + _RECORD_BYTES] for at in range(0, len(data) or 1, _RECORD_BYTES)]


class TlsSession:
    """One TLS connection over buffers in memory. Without `server_name` it is the server's end.

    The owner moves bytes between it and the socket, on one thread at a time. After an
    `ssl.SSLError` the session is over, and only `for_socket` is still of use.
    """

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._server_uri = server_name if _is_uri(server_name) else None
        host = None if self._server_uri else server_name
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, host)
        self._sealed: list[bytes] = []
        self.established = False
        self.closed_by_peer = False

    def receive(self, data: bytes) -> bytes:
        """Take bytes from the socket, and return the plaintext that they complete."""
        if self.closed_by_peer:  # OpenSSL reads no further, so the bytes would pile up.
            return b""
        pieces: list[bytes] = []
        for piece in _pieces(data):
            self._incoming.write(piece)
            self._decrypt(pieces)
        return b"".join(pieces)

    def send(self, plaintext: bytes) -> None:
        for piece in _pieces(plaintext):
            self._tls.write(piece)
            self._sealed.append(self._outgoing.read())

    @property
    def has_output(self) -> bool:
        return bool(self._sealed) or self._outgoing.pending > 0

    def for_socket(self) -> bytes:
        """Take the bytes that must be sent. After an error they are the alert that says why."""
        sealed, self._sealed = self._sealed, []
        return b"".join([*sealed, self._outgoing.read()])

    def _decrypt(self, pieces: list[bytes]) -> None:
        with contextlib.suppress(ssl.SSLWantReadError):
            if not self.established:
                self._shake_hands()
                self.established = True
            while self._incoming.pending and not self.closed_by_peer:
                pieces.append(self._tls.read(_RECORD_BYTES))
                self.closed_by_peer = not pieces[-1]

    def peer_identity(self) -> str:
        """The peer certificate's first URI name, or else its common name."""
        certificate: Any = self._tls.getpeercert()
        names = self._peer_uris()
        names += [v for part in certificate["subject"] for kind, v in part if kind == "commonName"]
        return str(names[0]) if names else ""

    def peer_certificate(self) -> bytes:
        """The peer's certificate in DER."""
        return self._tls.getpeercert(binary_form=True) or b""

    def _peer_uris(self) -> list[str]:
        certificate: Any = self._tls.getpeercert()
        return [value for kind, value in certificate.get("subjectAltName", ()) if kind == "URI"]

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLCertVerificationError as refusal:
            if refusal.verify_code in _OTHER_NAME_CODES:
                refusal.verify_message = f"{refusal.verify_message.rstrip('.')}; {_NAME_HINT}"
            raise
        if self._server_uri and self._server_uri not in self._peer_uris():
            error = ssl.SSLCertVerificationError()
            error.verify_message = f"it does not carry the URI {self._server_uri}; {_NAME_HINT}"
            raise error
