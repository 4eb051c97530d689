"""Mutual TLS 1.3 for the control connection: contexts, and a session that does no I/O."""

import contextlib
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpucache.errors import AuthenticationError

# Our own CA signs this name for shards alone, so a client that trusts it may dial any address.
OWN_CA_ORGANIZATION = "gpucache"
SHARD_NAME = "shard.gpucache.invalid"


@dataclass(frozen=True, slots=True)
class Credentials:
    key: Path
    certificate: Path
    ca: Path

    @classmethod
    def at(cls, path: Path) -> "Credentials":
        """One PEM file with all three, or a directory as Kubernetes lays out a TLS secret."""
        if path.is_dir():
            return cls(path / "tls.key", path / "tls.crt", path / "ca.crt")
        return cls(path, path, path)

    def context(self, *, server_side: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(
            ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT
        )
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        if server_side:
            context.num_tickets = 0
        for path in (self.key, self.certificate, self.ca):
            try:
                path.open("rb").close()
            except OSError as error:
                raise AuthenticationError(
                    f"cannot read the credentials {path}: {error.strerror}"
                ) from None
        try:
            context.load_cert_chain(self.certificate, self.key, password=b"")
        except ssl.SSLError:
            raise AuthenticationError(
                f"{self.key} is not an unencrypted PEM key that matches the first certificate "
                f"in {self.certificate}; issue new credentials"
            ) from None
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(self.ca)
        if not context.get_ca_certs():
            raise AuthenticationError(f"{self.ca} holds no CA certificate; add the CA's to it")
        return context


def expected_name(context: ssl.SSLContext, host: str) -> str:
    """The name that the server's certificate must carry."""
    authorities: list[Any] = context.get_ca_certs()
    ours = (("organizationName", OWN_CA_ORGANIZATION),)
    return SHARD_NAME if all(ours in each["subject"] for each in authorities) else host


class TlsSession:
    """Bytes in, bytes out. One thread at a time."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self.established = False
        self.closed_by_peer = False

    def receive(self, data: bytes) -> bytes:
        """Take bytes from the socket, and return the plaintext that they complete."""
        if self.closed_by_peer:  # OpenSSL reads no further, so the bytes would pile up
            return b""
        self._incoming.write(data)
        pieces = []
        with contextlib.suppress(ssl.SSLWantReadError):
            if not self.established:
                self._tls.do_handshake()
                self.established = True
            while self._incoming.pending and not self.closed_by_peer:
                pieces.append(self._tls.read(1 << 14))
                self.closed_by_peer = not pieces[-1]
        return b"".join(pieces)

    def send(self, plaintext: bytes) -> None:
        self._tls.write(plaintext)

    @property
    def has_output(self) -> bool:
        return self._outgoing.pending > 0

    def for_socket(self) -> bytes:
        """What must now be sent; after an error, the alert that tells the peer why."""
        return self._outgoing.read()

    def peer_identity(self) -> str:
        """The peer certificate's first URI name, or else its common name."""
        certificate: Any = self._tls.getpeercert()
        names = [value for kind, value in certificate.get("subjectAltName", ()) if kind == "URI"]
        names += [v for part in certificate["subject"] for kind, v in part if kind == "commonName"]
        return str(names[0]) if names else ""
