"""A member's two steps before its server starts: make a key, and wait for its certificate.

They need no access to the API. The public key leaves as the first step's termination message, and
the certificate arrives as the pod's annotations, which the kubelet keeps in files. Main thread.
"""

import time
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpucache.base.files import write_atomically
from gpucache.errors import AuthenticationError, ConfigError, Unavailable
from gpucache.security.authority import check_can_serve, pem_of
from gpucache.transport.control.tls import Credentials

_POLL_S = 0.2


def make_key(directory: Path, issued: Path, report: Path) -> None:
    """Lay `directory` out as credentials, with a new key and links to the files in `issued`."""
    key, own = ec.generate_private_key(ec.SECP256R1()), Credentials.at(directory)
    if not directory.is_dir():
        raise ConfigError(f"{directory} is not a directory; mount a volume there")
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    try:
        write_atomically(own.key, pem_of(key))
        for link in (own.certificate, own.ca):
            link.unlink(missing_ok=True)
            link.symlink_to(issued.absolute() / link.name)
        report.write_bytes(key.public_key().public_bytes(serialization.Encoding.PEM, form))
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None


def await_certificate(directory: Path, timeout_s: float) -> None:
    """Return once the certificate is this key's. After a reboot it is at first an earlier key's."""
    give_up_at = time.monotonic() + timeout_s
    while True:
        try:
            return check_can_serve(Credentials.at(directory))
        except AuthenticationError:
            if time.monotonic() >= give_up_at:
                raise Unavailable(
                    f"no certificate for the key in {directory} came in {timeout_s:g} s; read the "
                    "controller's log"
                ) from None
        time.sleep(_POLL_S)
