"""The stored lists of issued keys and of revocations. They are immutable, and any thread reads."""

import datetime
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import msgspec
from cryptography import x509
from msgspec import Meta

from gpucache.errors import ConfigError
from gpucache.security.authority import identity_of, key_id

FORMAT = 1

KeyId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Identity = Annotated[str, Meta(max_length=2048)]


@dataclass(frozen=True, slots=True)
class _Versioned:
    """Only the format number of a file, which is checked before the rest is parsed."""

    format: int


class _ListFile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A list that is stored as JSON of bounded size. An unusable file raises `ConfigError`."""

    format: int = FORMAT

    @classmethod
    def most_bytes(cls) -> int:
        return 64 << 20

    @classmethod
    def read(cls, path: Path, *, missing_ok: bool = False) -> Self:
        try:
            with path.open("rb") as file:
                data = file.read(min(os.fstat(file.fileno()).st_size, cls.most_bytes()) + 1)
        except OSError as error:
            if missing_ok and isinstance(error, FileNotFoundError):
                return cls()
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        return cls.from_json(data, str(path))

    @classmethod
    def from_json(cls, data: bytes, source: str) -> Self:
        cls._check_size(data, source)
        data = data.removeprefix(b"\xef\xbb\xbf")
        try:
            if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
                raise ConfigError(
                    f"{source} has format {found}, and this release reads {FORMAT}; "
                    "upgrade gpucache"
                )
            return msgspec.json.decode(data, type=cls)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ConfigError(f"{source} is damaged ({error!s:.200}); restore it") from None

    def to_json(self) -> bytes:
        data = msgspec.json.format(msgspec.json.encode(self)) + b"\n"
        self._check_size(data, "the list")
        return data

    @classmethod
    def _check_size(cls, data: bytes, source: str) -> None:
        if len(data) > cls.most_bytes():
            raise ConfigError(
                f"{source} is over {cls.most_bytes() >> 20} MiB; take out the entries of "
                "certificates that have expired, or rotate the CA and take out the old one's"
            )


class Revocation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Revokes every certificate that has this key or, with no key, the whole identity."""

    identity: Identity
    key: KeyId | None = None


class Revocations(_ListFile, frozen=True):
    """The contents of `revoked.json`. `|` merges two lists without duplicates."""

    revoked: tuple[Revocation, ...] = ()

    @classmethod
    def most_bytes(cls) -> int:
        return 1 << 20  # The list must fit in one frame.

    def __or__(self, other: "Revocations") -> "Revocations":
        return Revocations(revoked=tuple(dict.fromkeys(self.revoked + other.revoked)))


@dataclass(frozen=True, slots=True)
class IssuedKey:
    """The record of one certificate that was issued."""

    identity: Identity
    key: KeyId
    issuer: str
    expires: Annotated[datetime.datetime, Meta(tz=True)]

    @classmethod
    def of(cls, certificate: x509.Certificate) -> "IssuedKey":
        issuer, expires = certificate.issuer.rfc4514_string(), certificate.not_valid_after_utc
        return cls(identity_of(certificate), key_id(certificate), issuer, expires)


class Issued(_ListFile, frozen=True):
    """The contents of `issued.json`: the keys that were issued to clients.

    A renewal replaces a client's file but leaves the old key valid, so only this list allows every
    key of an identity to be revoked.
    """

    issued: tuple[IssuedKey, ...] = ()

    def adding(self, credentials: bytes) -> "Issued":
        """Return the list with these credentials' key, and without keys that expired long ago."""
        new = IssuedKey.of(x509.load_pem_x509_certificate(credentials))
        # An expired key is kept for a while, because a server's clock may be behind this one.
        long_ago = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=30)
        return Issued(issued=(*(each for each in self.issued if each.expires > long_ago), new))
