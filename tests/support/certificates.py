"""An outside CA, and its certificates laid out as Kubernetes mounts them."""

import datetime
import ipaddress
import secrets
import shutil

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import gpucache
from gpucache.security.authority import Authority
from tests.support.blocks import blocks_for, chain, contract_of

PEM = serialization.Encoding.PEM
LOOPBACK = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
_SIGNS_CERTIFICATES = x509.KeyUsage(True, False, False, False, False, True, True, False, False)


def certify(common_name, by=None, names=(), days=(-1, 1), *, is_ca=False, key=None):
    """Makes a key and its certificate, signed by `by`. Without `by` it is a self-signed CA."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={common_name}" if common_name else "")
    start, end = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(each) for each in days)
    issuer, issuer_key = (by.certificate.subject, by.key) if by else (subject, key)
    is_ca = is_ca or by is None
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), start, end
    ).add_extension(x509.BasicConstraints(is_ca, None), critical=True)
    # From Python 3.13 on, urllib3 refuses a chain without these.
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    if is_ca:
        builder = builder.add_extension(_SIGNS_CERTIFICATES, critical=True)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), not common_name)
    return Authority(key, builder.sign(issuer_key, hashes.SHA256()))


def directory_of(path, holder, *trusting, through=()):
    """Writes a TLS secret. Like the kubelet, it replaces one by swapping a single link."""
    (files := path / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (files / "tls.key").write_bytes(holder.key.private_bytes(PEM, *plain))
    for name, parts in (("tls.crt", (holder, *through)), ("ca.crt", trusting)):
        (files / name).write_bytes(b"".join(each.certificate.public_bytes(PEM) for each in parts))
    earlier = (path / "..data").resolve() if (path / "..data").exists() else None
    (path / "..data_tmp").symlink_to(files.name)
    (path / "..data_tmp").replace(path / "..data")
    if earlier:
        shutil.rmtree(earlier)
    else:
        for each in files.iterdir():
            (path / each.name).symlink_to(f"..data/{each.name}")
    return path


def round_trip(address, credentials):
    contract = contract_of()
    keys = chain(contract, 2)
    with gpucache.connect(address, credentials, timeout=30) as client:
        cache = client.cache(contract)
        cache.put(keys, blocks_for(contract, keys))
        assert list(map(bytes, cache.get(keys))) == blocks_for(contract, keys)
