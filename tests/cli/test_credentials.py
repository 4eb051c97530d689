import stat
from pathlib import Path

import pytest

import gpucache
from tests.cli.commands import command, complaint, contract, output
from tests.cli.test_status import ask, store
from tests.support.server_process import acl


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


def test_revoke_says_first_whose_memory_it_empties_and_a_dry_run_changes_nothing(start_server):
    reader = '[[acl]]\nidentity="reader"\ntenant="shop"\npermissions=["read"]\n'
    server = start_server(config=acl("default", "shop") + acl("engine", "shop") + reader)
    engine, _ = (output(issue(name, server.state_dir)).strip() for name in ("engine", "reader"))

    def revoke(*words):
        return command("credentials", "revoke", *words, "--state-dir", server.state_dir)

    emptied = "This empties the memory of the tenant shop, "
    with server.connect(timeout=60) as bystander:
        with gpucache.connect(server.address, engine, data_path="shared", timeout=60) as client:
            store(client, contract())
            said = output(revoke("engine", "--dry-run"))
            assert f"{emptied}since engine maps it: 16 KiB on {server.address}." in said
        assert "No blocks would be lost" in output(revoke("reader", "--dry-run"))
        assert Path(engine).exists()
        assert "engine" not in (server.state_dir / "revoked.json").read_text()
        assert ask(bystander, contract()) == 4
        assert revoke("engine").stderr.startswith(emptied)
        assert ask(bystander, contract()) == 0
        store(bystander, contract())
        assert "No blocks would be lost" in output(revoke("--resend", "--dry-run"))


def test_a_dry_run_with_no_server_says_that_it_does_not_know(tmp_path):
    words = ["revoke", "--identity", "engine", "--dry-run", "--state-dir", tmp_path / "absent"]
    said = output(command("credentials", *words))
    assert "Would revoke every key of engine" in said and "cost is not known" in said
    assert not (tmp_path / "absent").exists()
