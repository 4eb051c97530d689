import ssl

import pytest
from cryptography import x509

import gpucache
from gpucache.security.authority import Authority
from gpucache.transport.control.tls import SHARD_NAME, Credentials
from tests.support import server_faults
from tests.support.certificates import LOOPBACK, certify, directory_of, round_trip
from tests.support.server_process import acl
from tests.support.wire import dial


@pytest.fixture(scope="module")
def server(launch_for_module):
    return launch_for_module(config=acl("default", "default") + acl(SHARD_NAME, "default"))


@pytest.fixture(scope="module")
def own_ca(server):
    return Authority.from_pem((server.state_dir / "private" / "ca.pem").read_bytes())


def test_a_certificate_of_the_server_s_ca_is_welcome(server, own_ca, tmp_path):
    round_trip(server.address, directory_of(tmp_path / "c", certify("default", own_ca), own_ca))


@pytest.mark.parametrize("flaw", ["another CA", "expired", "not yet valid", "self-signed"])
def test_the_server_refuses_a_flawed_certificate(server, own_ca, tmp_path, flaw):
    holder = {
        "another CA": certify("default", Authority.create()),
        "expired": certify("default", own_ca, days=(-2, -1)),
        "not yet valid": certify("default", own_ca, days=(1, 2)),
        "self-signed": certify("default"),
    }[flaw]
    with pytest.raises(gpucache.AuthenticationError, match="refused our certificate"):
        round_trip(server.address, directory_of(tmp_path / "c", holder, own_ca))


def test_the_server_s_certificate_is_no_client_s(server):
    with pytest.raises(gpucache.AuthenticationError, match="refused our certificate"):
        round_trip(server.address, server.state_dir / "private" / "server.pem")


@pytest.mark.parametrize("flaw", ["CERTIFICATE_REQUIRED", "PROTOCOL_VERSION"])
def test_the_server_insists_on_a_certificate_and_on_tls_1_3(server, flaw):
    context = ssl.create_default_context(cafile=server.credentials)
    if flaw == "PROTOCOL_VERSION":
        context = Credentials.at(server.credentials).context(server_side=False)
        context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    with (
        pytest.raises(ssl.SSLError, match=flaw),
        context.wrap_socket(dial(server), server_hostname=SHARD_NAME) as sock,
    ):
        sock.recv(1)


def test_a_client_distrusts_a_server_of_another_ca(server, tmp_path):
    (tmp_path / "other.pem").write_bytes(Authority.create().client_credentials("default"))
    with pytest.raises(gpucache.AuthenticationError, match="is not trusted"):
        round_trip(server.address, tmp_path / "other.pem")


def test_a_client_s_certificate_cannot_pose_as_a_server(server, launch):
    impostor = launch(
        config=f'credentials = "{server.credentials_of(SHARD_NAME)}"',
        prepare=server_faults.serves_with_any_certificate,
    )
    with pytest.raises(gpucache.AuthenticationError, match=r"is not trusted.*purpose"):
        round_trip(impostor.address, server.credentials)


def test_under_an_outside_ca_the_server_s_name_is_checked_and_a_uri_is_the_identity(
    launch, tmp_path
):
    ca, uri = certify("a company"), "spiffe://example.test/engine"
    serving = directory_of(tmp_path / "s", certify("cache", ca, [LOOPBACK]), ca)
    server = launch(config=f'credentials = "{serving}"\n' + acl(uri, "t") + acl("plain", "t"))

    def client(name, *uris):
        holder = certify(name, ca, list(map(x509.UniformResourceIdentifier, uris)))
        return directory_of(tmp_path / f"{name}{len(uris)}", holder, ca)

    round_trip(server.address, client("unlisted", uri))
    round_trip(server.address, plain := client("plain"))
    with pytest.raises(gpucache.PermissionDenied, match="/other"):
        round_trip(server.address, client("plain", "spiffe://example.test/other"))
    with pytest.raises(gpucache.AuthenticationError, match="mismatch"):
        round_trip(server.address.replace("127.0.0.1", "localhost"), plain)


@pytest.mark.parametrize("anchor", ["root", "intermediate"])
def test_certificates_of_an_intermediate_work_whichever_is_trusted(launch, tmp_path, anchor):
    root = certify("a root")
    middle, other = (certify(name, root, is_ca=True) for name in ("an issuer", "another"))
    trusted = root if anchor == "root" else middle

    def mounted(name, by):
        return directory_of(tmp_path / name, certify(name, by, [LOOPBACK]), trusted, through=[by])

    config = f'credentials = "{mounted("cache", middle)}"\n' + acl("near", "t") + acl("far", "t")
    server = launch(config=config)
    round_trip(server.address, mounted("near", middle))
    if anchor == "root":
        round_trip(server.address, mounted("far", other))
    else:
        with pytest.raises(gpucache.AuthenticationError, match="refused our certificate"):
            round_trip(server.address, mounted("far", other))


def test_a_client_can_name_the_server_that_it_expects(launch, tmp_path, monkeypatch):
    ca, cache, engine = (
        certify("a company"),
        "spiffe://example.test/cache",
        "spiffe://example.test/e",
    )
    names = [x509.UniformResourceIdentifier(cache), x509.DNSName("cache.example.test")]
    serving = directory_of(tmp_path / "s", certify("", ca, names), ca)
    server = launch(config=f'credentials = "{serving}"\n' + acl(engine, "t"))
    holder = certify("", ca, [x509.UniformResourceIdentifier(engine)])
    client = directory_of(tmp_path / "c", holder, ca)
    for name in (cache, "cache.example.test"):
        monkeypatch.setenv("GPUCACHE_SERVER_NAME", name)
        round_trip(server.address, client)
    for name in ("", engine, f"{cache}/more", "other.example.test"):
        monkeypatch.setenv("GPUCACHE_SERVER_NAME", name)
        with pytest.raises(gpucache.AuthenticationError, match=r"not trusted.*set GPUCACHE_SERVER"):
            round_trip(server.address, client)
    monkeypatch.setenv("GPUCACHE_SERVER_NAME", ".example.test")  # OpenSSL's "any name below"
    with pytest.raises(gpucache.ConfigError, match="GPUCACHE_SERVER_NAME"):
        round_trip(server.address, client)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("tls.key", None, "cannot read"),
        ("tls.key", b"junk", "not an unencrypted PEM key"),
        ("tls.key", certify("other").to_pem(), "not an unencrypted PEM key"),
        ("tls.crt", b"", "not an unencrypted PEM key"),
        ("tls.crt", bytes(5 << 20), "over 4 MiB"),
        ("ca.crt", b"", "holds no CA certificate"),
        ("ca.crt", b"\xff junk", "holds no CA certificate"),
    ],
    ids=["no key", "junk key", "another's key", "empty certificate", "huge", "empty CA", "junk CA"],
)
def test_broken_credentials_get_one_line(tmp_path, name, content, complaint):
    ca = certify("a company")
    path = directory_of(tmp_path / "c", certify("client", ca), ca)
    (path / name).unlink()
    if content is not None:
        (path / name).write_bytes(content)
    with pytest.raises(gpucache.AuthenticationError, match=complaint) as raised:
        Credentials.at(path).context(server_side=False)
    assert name in str(raised.value)
    assert "\n" not in str(raised.value)
