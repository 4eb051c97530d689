import stat
from pathlib import Path

import pytest

import gpucache
from tests.cli.commands import command, complaint, contract, output


def issue(identity, state_dir):
    return command("credentials", "issue", identity, "--state-dir", state_dir)


def test_issued_credentials_are_private_and_carry_their_identity(start_server):
    server = start_server(config='[[acl]]\nidentity="engine"\ntenant="a"\npermissions=["read"]')
    listed, unlisted = (
        Path(output(issue(name, server.state_dir)).strip()) for name in ("engine", "other")
    )
    assert stat.S_IMODE(listed.stat().st_mode) == 0o600
    with gpucache.connect(server.address, listed, timeout=60) as client:
        assert client.cache(contract()).lookup([bytes(32)]) == 0
        assert client.stats.faults == {}
    with pytest.raises(gpucache.PermissionDenied, match="'other'"):
        gpucache.connect(server.address, unlisted, timeout=60)


def test_credentials_are_never_overwritten(server):
    before = server.credentials.read_bytes()
    assert "exists already" in complaint(issue("default", server.state_dir))
    assert server.credentials.read_bytes() == before


def test_issuing_without_a_ca_makes_nothing(tmp_path):
    assert "no CA" in complaint(issue("engine", tmp_path / "absent"))
    assert not (tmp_path / "absent").exists()
