import datetime

from cryptography.hazmat.primitives import serialization

from gpucache.security.authority import Authority, is_member_certificate
from gpucache.transport.control.tls import Credentials
from tests.support.certificates import PEM
from tests.support.manual import call


def test_a_pod_starts_only_with_a_certificate_for_its_newest_key(tmp_path):
    own, issued, report = (tmp_path / name for name in ("own", "issued", "report"))
    ca = Authority.create()

    def make_key():
        return call(["gpucache", "kubernetes", "make-key", str(own), str(issued), str(report)])

    def await_certificate():
        return call(["gpucache", "kubernetes", "await-certificate", str(own), "--timeout=0"])

    assert "mount a volume there" in make_key()[1]
    own.mkdir(), issued.mkdir()
    for _ in range(2):  # A node that reboots runs the steps again, with the old certificate there.
        assert make_key() == (0, "")
        assert "read the controller's log" in await_certificate()[1]
        public_key = serialization.load_pem_public_key(report.read_bytes())
        certificate = ca.member_certificate("node", public_key, datetime.timedelta(1))
        (issued / "tls.crt").write_bytes(certificate.public_bytes(PEM))
        (issued / "ca.crt").write_bytes(ca.certificate.public_bytes(PEM))
        assert await_certificate() == (0, "")
        assert is_member_certificate(Credentials.at(own), "node")
    assert (own / "tls.key").stat().st_mode & 0o777 == 0o600
