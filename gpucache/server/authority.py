"""The CA that a server makes for itself, and the credentials that it signs."""

import contextlib
import datetime
import secrets
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gpucache.errors import AuthenticationError
from gpucache.transport.tls import OWN_CA_ORGANIZATION, SHARD_NAME, Credentials

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, OWN_CA_ORGANIZATION),
                x509.NameAttribute(NameOID.COMMON_NAME, f"gpucache CA {secrets.token_hex(4)}"),
            ]
        )
        builder = _builder(name, name, key, is_ca=True)
        return cls(key, builder.sign(key, hashes.SHA256()))

    @classmethod
    def from_pem(cls, pem: bytes) -> "Authority":
        key = serialization.load_pem_private_key(pem, None)
        certificate = x509.load_pem_x509_certificate(pem)
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
        ):
            raise ValueError("the key is not the certificate's")
        return cls(key, certificate)

    def to_pem(self) -> bytes:
        return _key_pem(self.key) + self.certificate.public_bytes(_PEM)

    def client_credentials(self, identity: str) -> bytes:
        """One PEM: key, certificate, CA. It cannot serve, so a client cannot pose as a shard."""
        return self._issue(identity, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))

    def server_credentials(self) -> bytes:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return self._issue(
            SHARD_NAME, usage, x509.SubjectAlternativeName([x509.DNSName(SHARD_NAME)])
        )

    def _issue(self, common_name: str, *extensions: x509.ExtensionType) -> bytes:
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
        builder = _builder(subject, self.certificate.subject, key, is_ca=False)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        for extension in (signer, *extensions):
            builder = builder.add_extension(extension, critical=False)
        chain = (builder.sign(self.key, hashes.SHA256()), self.certificate)
        return _key_pem(key) + b"".join(certificate.public_bytes(_PEM) for certificate in chain)


def check_can_serve(credentials: Credentials) -> None:
    """OpenSSL would start with a certificate that every client then refuses."""
    credentials.context(server_side=True)
    path = credentials.certificate
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        extensions = certificate.extensions
    except (OSError, ValueError):
        return  # OpenSSL has read it, and is the judge of forms that this parser is stricter on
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


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_ca: bool
) -> x509.CertificateBuilder:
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
    return (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
