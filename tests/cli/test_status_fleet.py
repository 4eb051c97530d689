import json
import os
import signal
import urllib.request
from pathlib import Path

import pytest

from gpucache.cold.keyring import Keyring
from tests.cli.commands import command, complaint, contract, output, report
from tests.cli.test_status import serve_chats
from tests.support.members import Members
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The shards a and b, on one cold tier. Shard c is running, but the snapshot leaves it out."""
    home = tmp_path_factory.mktemp("fleet")
    cold = f'[cold]\nlocation = "{home}/cold"\nkey_file = "{home}/cold.key"\n'
    Keyring.read_or_create(home / "cold.key")
    with Members(home) as fleet:
        for name in "abc":
            fleet.start(name, more='metrics = "127.0.0.1:0"\n' + cold)
        fleet.apply("ab")
        fleet.await_tables("ab")
        eventually(lambda: all(fleet.status(name)["cold"]["state"] == "ready" for name in "ab"))
        yield fleet


def fleet_status(fleet, *flags):
    flags += ("--address", fleet.location, "--credentials", fleet.credentials)
    return command("status", *flags)


def test_a_fleets_status_adds_up_its_hits_and_compares_contracts_across_shards(fleet):
    for name, dtype, users in [("a", "float16", range(3)), ("b", "bfloat16", range(2))]:
        with fleet.connect(local=fleet.servers[name].address) as client:
            serve_chats(client, [contract(dtype=dtype)], users)
    found = report(fleet_status(fleet, "--json"))
    tenant = found["tenants"]["default"]
    assert (tenant["asked_blocks"], tenant["stored_blocks"], found["hit_rate"]) == (30, 18, 0.4)
    text = output(fleet_status(fleet, "--check"))
    assert "The fleet hit 40.0% of 30 blocks asked for, 40.0% from host" in text
    assert "dtype: asked 'bfloat16', stored 'float16'" in text
    rows = [line.split()[:2] for line in text.partition("\nCold tier ")[2].splitlines()]
    assert ["a", "ready"] in rows and ["b", "ready"] in rows


def test_a_shard_that_is_left_out_says_so_and_stays_ready(fleet):
    def readiness(name):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{fleet.status(name)['metrics_address']}/readyz") as answer:
            return answer.read().decode()

    eventually(lambda: fleet.membership("c")["epoch"])
    assert "snapshot does not name it" in readiness("c")
    assert readiness("a") == "ready\n"
    assert "does not name it" in complaint(command("status", "--check", server=fleet.servers["c"]))


def test_status_says_what_a_shard_has_not_taken_from_its_config(fleet):
    server = fleet.servers["a"]
    file = Path(server._scratch.name, "config.toml")
    config = file.read_text()
    for changed, said in [
        (config + "[tenants.gone]", "The config did not load: [tenants] names 'gone'"),
        ("retry_seconds = 7\n" + config, "These settings wait for a restart: retry_seconds"),
    ]:
        file.write_text(changed)
        os.kill(server.pid, signal.SIGHUP)
        eventually(lambda said=said: f"a: {said}" in output(fleet_status(fleet, "--check")))
        assert said in output(command("status", server=server))


def test_a_check_fails_when_a_shard_is_behind_and_not_when_the_operator_is(tmp_path):
    with Members(tmp_path) as fleet:
        fleet.start("a"), fleet.start("b")
        fleet.apply("a")
        first = Path(fleet.location).read_text()
        eventually(lambda: not fleet.membership("a")["directory_trouble"])
        fleet.location = str(copy := tmp_path / "copy.toml")
        copy.write_text(first.replace("epoch = 1", "epoch = 2"))
        assert "a: it is at epoch 1" in complaint(fleet_status(fleet, "--check"))
        fleet.apply("ab")
        copy.write_text(first)
        eventually(lambda: "it is at epoch 2" in output(fleet_status(fleet, "--check")))


def test_a_check_fails_when_a_shard_is_down(fleet):
    fleet.kill("b")
    assert "no answer" in output(fleet_status(fleet))
    result = fleet_status(fleet, "--check", "--json")
    assert "1 of 2 shards fail; b: " in complaint(result)
    assert json.loads(result.stdout)["shards"][1]["status"] is None
