"""Makes the fleet's keys and certificates, and renews them. The controller's thread."""

import base64
import datetime
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import lightkube
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Secret

from gpucache.base.files import write_atomically
from gpucache.cold.keyring import Keyring
from gpucache.controller.pods import MemberPod, give_certificate
from gpucache.errors import ConfigError, Unavailable
from gpucache.membership.kubernetes_api import find, store
from gpucache.security.authority import Authority, identity_of, pem_of, why_out_of_date
from gpucache.transport.control.tls import OWN_CA_ORGANIZATION

LIFETIME = datetime.timedelta(days=90)
_RENEW_WITH_LEFT = LIFETIME / 3
_OWN_IDENTITY = "controller"
_PEM = serialization.Encoding.PEM

log = logging.getLogger("gpucache.controller")


@dataclass(frozen=True, slots=True)
class ClientSecret:
    """A Secret that is to hold the credentials of one identity."""

    identity: str
    namespace: str
    name: str


class Issuer:
    """Signs with the fleet's CA, for one round of the controller.

    Each method writes only what is missing, of another CA, or in the last third of its life. So
    after a failure, the next round does what is left.
    """

    def __init__(self, client: lightkube.Client, secret: str, *, may_make_ca: bool) -> None:
        self._client = client
        if may_make_ca:
            _make_once(client, secret, lambda: _files_of(Authority.create().to_pem()))
        self._authority = _read_authority(client, secret)
        self._ca = self._authority.certificate.public_bytes(_PEM)

    def keep_own(self, directory: Path) -> None:
        """Keep the controller's own credentials. A single file would have to hold a root CA."""
        try:
            present = {each.name: each.read_bytes() for each in directory.glob("*.crt")}
            for name, data in self._renewed(_OWN_IDENTITY, present).items():
                write_atomically(directory / name, data)
        except OSError as error:
            raise ConfigError(
                f"cannot use {directory}: {error.strerror}; give other --credentials"
            ) from None

    def keep_client(self, wanted: ClientSecret) -> None:
        """Fill a Secret that the chart has made, so that no right to create one is needed there."""
        secret = self._client.get(Secret, wanted.name, namespace=wanted.namespace)
        if files := self._renewed(wanted.identity, _decoded(secret)):
            secret.data = _encoded(files)
            if store(self._client, secret, is_new=False):
                log.info("issued %s in %s/%s", wanted.identity, wanted.namespace, wanted.name)

    def keep_member(self, pod: MemberPod) -> None:
        certificate = _parsed(pod.certificate)
        if pod.public_key:
            public_key = _public_key_of(pod)
        elif certificate is not None:  # A kubelet may forget how a pod's first steps ended.
            public_key = certificate.public_key()
        else:
            return
        if not isinstance(public_key, ec.EllipticCurvePublicKey):
            raise ConfigError(f"{pod.name} reported no elliptic-curve public key; delete that pod")
        is_right = certificate is not None and certificate.public_key() == public_key
        if is_right and _is_fresh(certificate) and pod.ca == self._ca:
            return
        certificate = self._authority.member_certificate(pod.node, public_key, LIFETIME)
        give_certificate(self._client, pod, certificate.public_bytes(_PEM), self._ca)
        log.info("issued the member %s in the pod %s", pod.node, pod.name)

    def _renewed(self, identity: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return a client's new files, or none if the present ones will do."""
        certificate = _parsed(files.get("tls.crt", b""))
        is_right = certificate is not None and identity_of(certificate) == identity
        if is_right and _is_fresh(certificate) and files.get("ca.crt") == self._ca:
            return {}
        pem = self._authority.client_credentials(identity, LIFETIME)
        return _files_of(pem) | {"ca.crt": self._ca}


def make_cold_key(client: lightkube.Client, secret: str) -> None:
    _make_once(client, secret, lambda: {"cold.key": Keyring.create().to_json()})


def _make_once(
    client: lightkube.Client, name: str, make_files: Callable[[], Mapping[str, bytes]]
) -> None:
    """Make a Secret unless there is one. No release owns it, so it outlasts an uninstall."""
    if find(client, Secret, name) is None:
        secret = Secret(metadata=ObjectMeta(name=name), data=_encoded(make_files()))
        if store(client, secret, is_new=True):
            log.info("made the Secret %s; back it up", name)


def _read_authority(client: lightkube.Client, name: str) -> Authority:
    if (secret := find(client, Secret, name)) is None:
        raise Unavailable(f"there is no Secret {name} yet; look at the Certificate of that name")
    files = _decoded(secret)
    try:
        read = Authority.from_pem(files["tls.key"] + b"\n" + files["tls.crt"])
        is_ca = read.certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    except (KeyError, ValueError, TypeError, UnsupportedAlgorithm, x509.ExtensionNotFound):
        is_ca = False
    if not is_ca:
        raise ConfigError(
            f"the Secret {name} needs a CA's elliptic-curve key in tls.key, and its certificate in "
            "tls.crt; restore it, or delete it"
        )
    if not _is_named_as_ours(read.certificate):
        raise ConfigError(
            f"the CA in the Secret {name} needs O={OWN_CA_ORGANIZATION} in its subject, or no "
            "client would trust a member; issue it again with that, or delete it"
        )
    if why := why_out_of_date(read.certificate):
        raise ConfigError(f"the CA in the Secret {name} {why}; renew it, or delete it")
    # The CAs above it are left out, so that nothing else that they sign can claim an identity.
    return Authority(read.key, read.certificate)


def _is_named_as_ours(certificate: x509.Certificate) -> bool:
    """Under any other CA, a client wants the address that it dials in a member's certificate."""
    ours = x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, OWN_CA_ORGANIZATION)
    return x509.RelativeDistinguishedName([ours]) in certificate.subject.rdns


def _public_key_of(pod: MemberPod) -> object:
    try:
        return serialization.load_pem_public_key(pod.public_key)
    except (ValueError, UnsupportedAlgorithm):
        return None


def _parsed(pem: bytes) -> x509.Certificate | None:
    try:
        return x509.load_pem_x509_certificate(pem)
    except ValueError:
        return None


def _is_fresh(certificate: x509.Certificate | None) -> bool:
    renew_by = datetime.datetime.now(datetime.UTC) + _RENEW_WITH_LEFT
    return certificate is not None and certificate.not_valid_after_utc > renew_by


def _files_of(pem: bytes) -> dict[str, bytes]:
    """Split a key and its certificate into the files of a TLS secret."""
    key, certificate = (
        serialization.load_pem_private_key(pem, None),
        x509.load_pem_x509_certificate(pem),
    )
    return {"tls.key": pem_of(key), "tls.crt": certificate.public_bytes(_PEM)}


def _decoded(secret: Secret) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in (secret.data or {}).items()}


def _encoded(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(data).decode() for name, data in files.items()}
