"""The two lists that go with certificates, and their files: keys issued, and what is revoked."""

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
    format: int


class _Register(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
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
    """Of every certificate that has this key; or, with no key, of the identity."""

    identity: Identity
    key: KeyId | None = None


class Revocations(_Register, frozen=True):
    revoked: tuple[Revocation, ...] = ()

    @classmethod
    def most_bytes(cls) -> int:
        return 1 << 20  # it travels in one frame

    def __or__(self, other: "Revocations") -> "Revocations":
        return Revocations(revoked=tuple(dict.fromkeys(self.revoked + other.revoked)))


@dataclass(frozen=True, slots=True)
class Issue:
    identity: Identity
    key: KeyId
    issuer: str
    expires: Annotated[datetime.datetime, Meta(tz=True)]

    @classmethod
    def of(cls, certificate: x509.Certificate) -> "Issue":
        issuer, expires = certificate.issuer.rfc4514_string(), certificate.not_valid_after_utc
        return cls(identity_of(certificate), key_id(certificate), issuer, expires)


class Issued(_Register, frozen=True):
    """Clients' keys, which outlive their files: a renewal leaves the earlier key valid."""

    issued: tuple[Issue, ...] = ()

    def adding(self, credentials: bytes) -> "Issued":
        new = Issue.of(x509.load_pem_x509_certificate(credentials))
        # A server's clock may be behind this one.
        long_ago = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=30)
        return Issued(issued=(*(each for each in self.issued if each.expires > long_ago), new))
