"""The CA that a server makes for itself, and checks on certificates. Any thread."""

import contextlib
import datetime
import hashlib
import secrets
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gpucache.errors import AuthenticationError
from gpucache.security.acl import MEMBER_PREFIX
from gpucache.transport.control.tls import OWN_CA_ORGANIZATION, SHARD_NAME, Credentials, read_pem

_LIFETIME = datetime.timedelta(days=3650)
OWN_SERVER_LIFETIME = datetime.timedelta(days=90)
_CLOCK_SKEW = datetime.timedelta(days=1)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Authority:
    """A CA's key and certificate. It is immutable, and a rotation makes a new one.

    `overlap` is empty except during a rotation. It then holds this CA's certificate as signed by
    the old CA, followed by the old CA's own. Credentials carry both, so they can verify a peer of
    either CA and be verified by one.
    """

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    overlap: tuple[x509.Certificate, ...] = ()

    @classmethod
    def create(cls) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, OWN_CA_ORGANIZATION),
                x509.NameAttribute(NameOID.COMMON_NAME, f"gpucache CA {secrets.token_hex(4)}"),
            ]
        )
        return cls(key, _sign(name, key.public_key(), name, key, _LIFETIME, is_ca=True))

    @classmethod
    def from_pem(cls, pem: bytes) -> "Authority":
        key = serialization.load_pem_private_key(pem, None)
        certificate, *overlap = x509.load_pem_x509_certificates(pem)
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
        ):
            raise ValueError("the key is not the certificate's")
        return cls(key, certificate, tuple(overlap))

    def to_pem(self) -> bytes:
        return pem_of(self.key, self.certificate, *self.overlap)

    def successor(self) -> "Authority":
        """Make the next CA. There is no overlap if this one is out of date and cannot sign."""
        new = Authority.create()
        if why_out_of_date(self.certificate):
            return new
        left = self.certificate.not_valid_after_utc - datetime.datetime.now(datetime.UTC)
        cross_signed = self._certify(
            new.certificate.subject, new.key.public_key(), left, is_ca=True
        )
        return Authority(new.key, new.certificate, (cross_signed, self.certificate))

    def client_credentials(
        self, identity: str, lifetime: datetime.timedelta | None = None
    ) -> bytes:
        """Issue one PEM with key, certificate and CA, which cannot be used to pose as a shard."""
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return self._issue(identity, lifetime, usage)

    def server_credentials(self, lifetime: datetime.timedelta | None = None) -> bytes:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        names = x509.SubjectAlternativeName([x509.DNSName(SHARD_NAME)])
        return self._issue(SHARD_NAME, lifetime, usage, names)

    def member_credentials(self, name: str, lifetime: datetime.timedelta | None = None) -> bytes:
        """Issue a server's credentials, with which it can also prove its name to other shards."""
        return self._issue(SHARD_NAME, lifetime, *_member_extensions(name))

    def member_certificate(
        self, name: str, public_key: ec.EllipticCurvePublicKey, lifetime: datetime.timedelta
    ) -> x509.Certificate:
        """Issue the certificate of `member_credentials`, for a key that the member made itself."""
        return self._certify(_named(SHARD_NAME), public_key, lifetime, *_member_extensions(name))

    def with_own_chain(self, credentials: bytes) -> bytes:
        """Keep the credentials' key and certificate, and put this CA's chain after them."""
        key = serialization.load_pem_private_key(credentials, None)
        return pem_of(key, x509.load_pem_x509_certificate(credentials), *self._chain)

    @property
    def _chain(self) -> tuple[x509.Certificate, ...]:
        # A peer follows the first certificate that fits, so the cross-signed one comes first. The
        # self-signed one would not lead a peer that trusts only the old CA to that CA.
        return (*self.overlap[:1], self.certificate, *self.overlap[1:])

    def _issue(
        self, common_name: str, lifetime: datetime.timedelta | None, *extensions: x509.ExtensionType
    ) -> bytes:
        key = ec.generate_private_key(ec.SECP256R1())
        subject, lifetime = _named(common_name), lifetime or _LIFETIME
        certificate = self._certify(subject, key.public_key(), lifetime, *extensions)
        return pem_of(key, certificate, *self._chain)

    def _certify(
        self,
        subject: x509.Name,
        public_key: ec.EllipticCurvePublicKey,
        lifetime: datetime.timedelta,
        *extensions: x509.ExtensionType,
        is_ca: bool = False,
    ) -> x509.Certificate:
        # A CA that was made elsewhere may derive its key's identifier in another way than we do.
        with contextlib.suppress(x509.ExtensionNotFound):
            own = self.certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
            extensions += (
                x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own.value),
            )
        issuer = self.certificate.subject, self.key
        return _sign(subject, public_key, *issuer, lifetime, *extensions, is_ca=is_ca)


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _member_extensions(name: str) -> tuple[x509.ExtensionType, ...]:
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    identity = x509.UniformResourceIdentifier(MEMBER_PREFIX + name)
    names = x509.SubjectAlternativeName([x509.DNSName(SHARD_NAME), identity])
    return x509.ExtendedKeyUsage(usages), names


def key_id(certificate: x509.Certificate) -> str:
    """The SHA-256 of the certificate's public key.

    The certificate's own hash would not do, because its holder can change an ECDSA signature into
    another valid one.
    """
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    der = certificate.public_key().public_bytes(serialization.Encoding.DER, form)
    return hashlib.sha256(der).hexdigest()


def peer_key_id(der: bytes) -> str:
    """The key id of a DER certificate, or "" if only OpenSSL can parse it.

    A peer with such a certificate can be revoked only by its identity.
    """
    try:
        return key_id(x509.load_der_x509_certificate(der))
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return ""


def identity_of(certificate: x509.Certificate) -> str:
    """The identity as the server reads it: the first URI name, or else the common name."""
    names: list[str] = []
    with contextlib.suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        names += others.value.get_values_for_type(x509.UniformResourceIdentifier)
    names += [
        str(each.value) for each in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    ]
    return names[0] if names else ""


def is_member_certificate(credentials: Credentials, name: str) -> bool:
    """Whether other shards would take a client with these credentials for the member `name`."""
    try:
        certificate = x509.load_pem_x509_certificate(read_pem(credentials.certificate))
        with contextlib.suppress(x509.ExtensionNotFound):
            usages = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
            if ExtendedKeyUsageOID.CLIENT_AUTH not in usages:
                return False
        return identity_of(certificate) == MEMBER_PREFIX + name
    except (ValueError, x509.InvalidVersion, x509.DuplicateExtension):
        return False


def lifetime_of(certificate: x509.Certificate) -> datetime.timedelta:
    """The lifetime that was requested for a certificate of this CA, without the margin for skew."""
    return certificate.not_valid_after_utc - certificate.not_valid_before_utc - _CLOCK_SKEW


def check_can_serve(credentials: Credentials) -> None:
    """Refuse a certificate that OpenSSL would load but that every client would then reject."""
    credentials.context(server_side=True)
    path = credentials.certificate
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        extensions = certificate.extensions
    except (OSError, ValueError):
        return  # OpenSSL has accepted the file, and this parser is stricter than it needs to be.
    why = why_out_of_date(certificate)
    with contextlib.suppress(x509.ExtensionNotFound):
        usages = extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        if ExtendedKeyUsageOID.SERVER_AUTH not in usages:
            why = "is not for servers (it lacks the usage serverAuth)"
    if why:
        raise AuthenticationError(f"the certificate {path} {why}; give the server another")


def why_out_of_date(certificate: x509.Certificate) -> str | None:
    now = datetime.datetime.now(datetime.UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
    if now < certificate.not_valid_before_utc:
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
    return None


def _sign(
    subject: x509.Name,
    public_key: ec.EllipticCurvePublicKey,
    issuer: x509.Name,
    issuer_key: ec.EllipticCurvePrivateKey,
    lifetime: datetime.timedelta,
    *extensions: x509.ExtensionType,
    is_ca: bool,
) -> x509.Certificate:
    now = datetime.datetime.now(datetime.UTC)
    unused = [
        "content_commitment",
        "key_encipherment",
        "data_encipherment",
        "key_agreement",
        "encipher_only",
        "decipher_only",
    ]
    usage = x509.KeyUsage(
        digital_signature=True, key_cert_sign=is_ca, crl_sign=is_ca, **dict.fromkeys(unused, False)
    )
    builder = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(subject)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
        .add_extension(usage, critical=True)
    )
    for extension in (x509.SubjectKeyIdentifier.from_public_key(public_key), *extensions):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(issuer_key, hashes.SHA256())


def pem_of(key: PrivateKeyTypes, *certificates: x509.Certificate) -> bytes:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(_PEM, *plain) + b"".join(c.public_bytes(_PEM) for c in certificates)
