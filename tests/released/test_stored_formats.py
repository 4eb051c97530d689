"""Today's code opens all that a release stored. Each test works on a copy of its sample.

The samples name ports that nothing of the test listens on, so no test connects by way of them.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import gpucache
from gpucache.cli.main import main
from gpucache.testing import EmbeddedServer
from tests.support.blocks import blocks_for, contract_of, kv_for
from tests.support.servers import eventually

HERE = Path(__file__).parent
ACL = "".join(
    f'[[acl]]\nidentity = "{identity}"\ntenant = "default"\npermissions = ["read", "operate"]\n'
    for identity in ("default", "engine", "lost", "banned")
)


def copy_of(sample, tmp_path):
    """The copies have the present time, so that no cold pack is past its retention."""
    return shutil.copytree(sample, tmp_path / sample.name, copy_function=shutil.copyfile)


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/state")))
def release(request, tmp_path):
    return copy_of(HERE / request.param, tmp_path)


@pytest.fixture
def run(capsys):
    """Runs `gpucache` with `--json`, and returns its report, or its message if it failed."""

    def run(*words):
        capsys.readouterr()
        has_failed = main([*map(str, words), "--json"])
        output, errors = capsys.readouterr()
        return errors if has_failed else json.loads(output)

    return run


def status(run, server, credentials):
    return run("status", "--address", server.address, "--credentials", credentials)


@contextlib.contextmanager
def serving_cold(sample, run):
    """Gives a server that has read the sample's catalog, and a client of it."""
    config = f'[cold]\nkey_file = "{sample}/cold.key"'
    with (
        EmbeddedServer("16MiB", config=config, cold=sample / "cold") as server,
        server.connect(timeout=120) as client,
    ):
        eventually(lambda: status(run, server, server.credentials)["cold"]["state"] == "ready")
        yield server, client


def standings(listing):
    """A server replaces its own short-lived certificate when it starts, so its age is no matter."""
    rows = (row for row in listing["credentials"] if row["kind"] != "server")
    return sorted((row["name"], row["kind"], row["standing"]) for row in rows)


def test_a_server_serves_the_blocks_of_cold_format_1(tmp_path, run):
    sample = copy_of(HERE / "cold_format_1", tmp_path)
    kept, flushed = contract_of(100), contract_of(100, model="test/flushed")
    keys = [bytes([number]) * 32 for number in range(4)]
    with serving_cold(sample, run) as (server, client):
        found = [list(map(bytes, client.cache(kept).get([key]))) for key in keys]
        # Keys 1 and 2 were invalidated, and key 1 was put again. The other model was flushed.
        first, second, _, fourth = blocks_for(kept, keys)
        assert found == [[first], [second], [], [fourth]]
        assert client.cache(flushed).get(keys) == []
        cold = status(run, server, server.credentials)["cold"]
    assert (cold["key"], cold["tombstones"], cold["unreadable"], cold["errors"]) == (2, 2, {}, {})


def test_a_server_serves_the_packed_and_labelled_blocks_of_cold_format_2(tmp_path, run):
    sample, contract = copy_of(HERE / "cold_format_2", tmp_path), contract_of(8192)
    keys = [bytes([number]) * 32 for number in range(4)]
    with serving_cold(sample, run) as (server, client):
        # Block 1 did not fit its packed form. Block 3 had a label that was erased.
        assert client.cache(contract).get(keys) == kv_for(contract, keys, wild=[1])[:3]
        assert client.stats.unverified_blocks == 0
        assert status(run, server, server.credentials)["packed_blocks"] == 2
        assert client.erase("stays")
        assert len(client.cache(contract).get(keys)) == 2


def test_a_snapshot_gives_its_epoch_and_members(release):
    snapshot = gpucache.ControlPlane(release / "fleet.toml").snapshot()
    assert snapshot.epoch == 2
    assert [(each.name, each.weight) for each in snapshot.shards] == [("a", 1), ("b", 3)]
    assert all(
        f'"{each.address}"' in (release / "fleet.toml").read_text() for each in snapshot.shards
    )


def test_every_credential_is_listed_with_its_standing(release, run):
    assert standings(run("credentials", "list", "--state-dir", release / "state")) == [
        ("b", "shard", "valid"),
        ("banned", "client", "revoked"),
        ("banned", "outside", "revoked"),
        ("default", "client", "valid"),
        ("engine", "client", "replaced"),
        ("engine", "client", "valid"),
        ("lost", "client", "revoked"),
    ]


def test_a_server_goes_on_from_a_state_directory(release, run):
    state = release / "state"
    old_log = (state / "audit.log").read_text()
    # A server that cannot read the fleet's snapshot goes by the last one that it saw.
    (release / "fleet.toml").write_text("not a snapshot")
    config = f'name = "a"\nmembership = "{release}/fleet.toml"\n{ACL}'
    with EmbeddedServer("16MiB", state_dir=state, config=config) as server:
        for admitted in ("state/credentials/default", "state/credentials/engine"):
            report = status(run, server, release / f"{admitted}.pem")
            assert (report["membership"]["epoch"], report["security"]["revocations"]) == (2, 2)
        assert status(run, server, release / "engine-before-renewal.pem")["blocks"] == 0
        for revoked in ("lost", "state/credentials/banned"):
            assert "revoked" in status(run, server, release / f"{revoked}.pem")
        assert main(["credentials", "issue", "new", "--state-dir", str(state)]) == 0
        assert "not in the server's ACL" in status(run, server, state / "credentials/new.pem")
    log = (state / "audit.log").read_text()
    assert log.startswith(old_log)
    added = map(json.loads, log.removeprefix(old_log).splitlines())
    denied = {record["identity"] for record in added if record["event"] == "denied"}
    assert denied == {"lost", "banned", "new"}


def test_a_shard_joins_with_its_certificate_and_the_snapshot(release, run):
    config = f'credentials = "{release}/state/shards/b.pem"\nmembership = "{release}/fleet.toml"'
    with EmbeddedServer("16MiB", config=f'name = "b"\n{config}') as server:
        member = status(run, server, release / "state/credentials/default.pem")["membership"]
    assert (member["epoch"], member["directory_trouble"]) == (2, None)
    assert member["share"] == 0.7478790283203125  # The release gave b this share of the keys.


def test_a_rotation_of_the_ca_can_be_finished(release, run):
    state = release / "rotating"
    assert run("credentials", "list", "--state-dir", state)["ca"]["rotating"]
    assert main(["credentials", "rotate", "--finish", "--state-dir", str(state)]) == 0
    listing = run("credentials", "list", "--state-dir", state)
    assert not listing["ca"]["rotating"]
    assert ("default", "client", "valid") in standings(listing)
