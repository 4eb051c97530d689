import json

import pytest

from tests.cli.commands import command, complaint, output, report
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import Members


def store(client, contract):
    keys = chain(contract, 70)
    assert client.cache(contract).put(keys, blocks_for(contract, keys)) == 70


def stored(client, contract):
    return sum(client.cache(contract).contains(chain(contract, 70)))


def test_a_flush_reaches_every_shard_and_names_one_that_it_missed(tmp_path):
    old, other = contract_of(model="old"), contract_of(model="other")
    with Members(tmp_path) as fleet:
        for name in "ab":
            fleet.start(name)
        fleet.apply("ab")
        where = ["--address", fleet.location, "--credentials", fleet.credentials]
        with fleet.connect() as client:
            store(client, old)
            store(client, other)
            told = output(command("flush", "--model", "old", *where))
            assert told == "Flushed 70 blocks from memory on 2 of 2 shards.\n"
            assert (stored(client, old), stored(client, other)) == (0, 70)
            fleet.kill("b")
            result = command("flush", "--all", "--json", *where)
            assert "not flushed on b" in complaint(result)
            printed = json.loads(result.stdout)
            assert ([*printed["shards"]], [*printed["failed"]]) == (["a"], ["b"])
            assert stored(client, other) == 0


def test_names_that_are_given_together_must_all_match(server):
    contracts = [contract_of(model=m, namespace=n) for m in "xy" for n in "xy"]
    with server.connect(timeout=30) as client:
        for each in contracts:
            store(client, each)
        assert "must match exactly" in output(command("flush", "--tenant", "x", server=server))
        flags = ["--tenant", "default", "--model", "x", "--namespace", "y", "--json"]
        assert report(command("flush", *flags, server=server))["flushed_blocks"] == 70
        assert [stored(client, each) for each in contracts] == [70, 0, 70, 70]


@pytest.mark.parametrize("flags", [[], ["--tenant", ""], ["--all", "--model", "x"]])
def test_a_flush_that_may_be_wider_than_was_meant_is_refused(flags):
    assert "--tenant" in complaint(command("flush", *flags))
