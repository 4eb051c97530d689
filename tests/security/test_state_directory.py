import datetime
import json
import os
import re
import stat

import pytest

import gpucache
from gpucache.security import authority
from gpucache.security.state_directory import State
from tests.support.servers import status

# Later releases must read this, so a change here needs a new number in `format`.
FORMAT_1 = {
    "address": 0o644,
    "audit.log": 0o600,
    "credentials": 0o700,
    "credentials/default.pem": 0o600,
    "format": 0o644,
    "lock": 0o600,
    "private": 0o700,
    "private/ca.pem": 0o600,
    "private/issued.json": 0o600,
    "private/server.pem": 0o600,
    "revoked.json": 0o644,
    "socket": 0o755,
    "socket/shared.sock": 0o600,
}


def pem_sections(path):
    return re.findall(r"-----BEGIN (.+)-----", path.read_text())


@pytest.fixture
def state(tmp_path):
    state = State(tmp_path / "state")
    with state.locked():
        state.own_credentials()
    return state


def test_a_first_start_writes_format_1(start_server):
    umask = os.umask(0o022)
    try:
        server = start_server()
    finally:
        os.umask(umask)
    root = server.state_dir
    modes = {
        str(each.relative_to(root)): stat.S_IMODE(each.stat().st_mode) for each in root.rglob("*")
    }
    assert modes == FORMAT_1
    assert (root / "format").read_text() == "1\n"
    assert (root / "address").read_text() == f"{server.address}\n"
    assert json.loads((root / "revoked.json").read_text()) == {"format": 1, "revoked": []}
    issued = json.loads((root / "private/issued.json").read_text())
    assert (issued["format"], *issued["issued"][0]) == (1, "identity", "key", "issuer", "expires")
    assert pem_sections(root / "private/ca.pem") == ["PRIVATE KEY", "CERTIFICATE"]
    assert pem_sections(server.credentials) == ["PRIVATE KEY", "CERTIFICATE", "CERTIFICATE"]


def test_a_format_1_directory_keeps_its_ca_and_its_credentials(start_server, tmp_path):
    ca = authority.Authority.create()
    files = {
        "format": b"1\n",
        "private/ca.pem": ca.to_pem(),
        "credentials/default.pem": ca.client_credentials("default"),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert status(start_server(state_dir=tmp_path))["blocks"] == 0
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("lost", ["private/ca.pem", "credentials/default.pem"])
def test_a_start_after_a_lost_file_leaves_default_credentials_that_work(start_server, state, lost):
    (state.path / lost).unlink()
    assert status(start_server(state_dir=state.path))["blocks"] == 0


def test_a_later_format_is_refused_and_left_alone(state):
    (state.path / "format").write_text("2\n")
    with pytest.raises(gpucache.ConfigError, match="upgrade gpucache"), state.locked():
        pass
    with pytest.raises(gpucache.ConfigError, match="upgrade gpucache"):
        state.issue("engine")
    assert (state.path / "format").read_text() == "2\n"


def test_two_servers_cannot_share_a_directory(state):
    with state.locked(), pytest.raises(gpucache.ConfigError, match="is using"), state.locked():
        pass


def test_a_damaged_ca_is_refused_and_not_replaced(state):
    (ca := state.path / "private/ca.pem").write_text("damaged")
    with pytest.raises(gpucache.ConfigError, match="restore it"):
        state.own_credentials()
    assert ca.read_text() == "damaged"


def test_an_expired_ca_is_refused(state, monkeypatch):
    monkeypatch.setattr(authority, "_LIFETIME", datetime.timedelta(hours=-1))
    (state.path / "private/ca.pem").write_bytes(authority.Authority.create().to_pem())
    with pytest.raises(gpucache.ConfigError, match="expired on"):
        state.own_credentials()


@pytest.mark.parametrize("identity", ["", "../private/ca", ".hidden", "a b", "a\n", "x" * 65])
def test_an_identity_is_a_plain_file_name(state, identity):
    with pytest.raises(gpucache.ConfigError, match="an identity is"):
        state.issue(identity)
