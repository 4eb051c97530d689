import itertools
import json
import re

import pytest

from tests.cli.commands import command, complaint, contract, output, report
from tests.support.servers import eventually, status

TOKENS = range(64)


def store(client, contract, salt=b""):
    keys = contract.keys(TOKENS, salt)
    assert client.cache(contract).put(keys, [bytes(contract.block_bytes)] * len(keys)) == len(keys)


def ask(client, contract):
    return client.cache(contract).lookup(contract.keys(TOKENS))


@pytest.fixture
def client(server):
    with server.connect(timeout=60) as client:
        yield client


def test_status_shows_the_tiers_and_what_is_stored(server, client):
    store(client, contract())
    assert ask(client, contract()) == 4
    text = output(command("status", server=server))
    [host] = [line.split() for line in text.splitlines() if line.startswith("host")]
    assert (host[1:3], host[5:7]) == (["64", "MiB"], ["16", "KiB"])
    assert "org/model@one" in text
    assert "never hit" not in text
    assert report(command("status", "--json", server=server))["tiers"]["host"]["blocks"] == 4


@pytest.mark.parametrize(
    ("stored", "asked", "difference"),
    [
        ({}, {"revision": "two"}, "revision: asked 'two', stored 'one'"),
        ({"extra": {"order": "kv"}}, {}, "extra.order: asked unset, stored 'kv'"),
        ({"extra": {"fp8": 1}}, {"extra": {"fp8": True}}, "extra.fp8: asked True, stored 1"),
    ],
)
def test_status_names_the_field_in_which_the_nearest_contract_differs(
    server, client, stored, asked, difference
):
    store(client, contract(model="org/other", dtype="int8", layers=3))
    store(client, contract(**stored))
    assert ask(client, contract(**asked)) == 0
    assert f"differs in:\n    {difference}\n\n" in output(command("status", server=server))


@pytest.mark.parametrize("looks_up", [False, True])
def test_a_contract_and_its_tenant_have_the_same_hit_rate(server, client, looks_up):
    store(client, contract())
    cache, keys = client.cache(contract()), contract().keys(range(160))
    assert not looks_up or cache.lookup(keys) == 4
    assert len(cache.get(keys)) == 4
    eventually(lambda: not status(server)["leases"])
    lines = output(command("status", server=server)).splitlines()
    assert [line.split().count("40.0%") for line in lines if "%" in line] == [1, 3, 1, 1]


def serve_chats(client, contracts, users):
    """An engine asks for each prompt and saves it, so it soon finds its own system prompt."""
    for user, each in itertools.product(users, contracts):
        cache, keys = client.cache(each), each.keys([*TOKENS, *[user] * 32])
        cache.get(keys[: cache.lookup(keys)])
        cache.put(keys, [bytes(each.block_bytes)] * len(keys))


def engine(tp_size=2, extra=(), **changes):
    """The contracts of an engine that has several ranks, and two cache groups."""
    return [
        contract(
            tp_rank=rank,
            tp_size=tp_size,
            extra={
                "group": group,
                "layer_specs": f"{group} {changes.get('block_tokens')}",
                **dict(extra),
            },
            **changes,
        )
        for rank, group in itertools.product(range(tp_size), range(2))
    ]


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"block_tokens": 32}, "block_tokens (the engine's block size): asked 32, stored 16"),
        ({"model": "/models/one"}, "model: asked '/models/one', stored 'org/model'"),
        ({"tp_size": 1}, "tp_size (the tensor-parallel size): asked 1, stored 2"),
        ({"extra": {"hash_seed": "7"}}, "PYTHONHASHSEED): asked '7', stored unset"),
    ],
)
def test_the_differing_field_is_still_named_once_each_engine_hits_its_own_blocks(
    server, client, changes, difference
):
    serve_chats(client, engine(), range(3))
    serve_chats(client, engine(**changes), range(2))
    text = output(command("status", server=server))
    assert "never hit" not in text
    [told] = re.findall(r"cannot use the blocks of Contract \d+. They differ in:\n(.*)\n\n", text)
    assert told.endswith(difference)


def test_the_differing_field_is_named_among_more_contracts_than_status_lists(server, client):
    for number in range(32):
        large = contract(model=f"org/{number}", revision=str(number))
        client.cache(large).put(large.keys(range(160)), [bytes(large.block_bytes)] * 10)
    ranks = [contract(model="org/wide", revision="wide", tp_rank=n, tp_size=32) for n in range(32)]
    assert client.lookup_async(ranks, ranks[0].keys(range(320))).result() == 0
    serve_chats(client, [contract(), contract(dtype="bfloat16")], range(2))
    assert re.search("dtype: asked '.?float16', stored", output(command("status", server=server)))


def test_one_engines_ranks_and_groups_and_other_models_are_not_blamed(server, client):
    serve_chats(client, engine(), range(1))
    assert "differs in" not in output(command("status", server=server))
    others = [*engine(layers=3), *engine(model="org/other", revision="two")]
    serve_chats(client, engine() + others, range(2))
    assert "differ" not in output(command("status", server=server))


def test_a_check_fails_while_the_server_drains(server):
    assert "blocks" in output(command("status", "--check", server=server))
    command("cluster", "drain", server=server)
    result = command("status", "--check", "--json", server=server)
    assert "draining" in complaint(result) and json.loads(result.stdout)["draining"]
    assert "one of them" in complaint(command("status", "--check", "--watch", server=server))


def test_status_says_when_only_the_keys_differ(server, client):
    store(client, contract(), salt=b"another")
    assert ask(client, contract()) == 0
    assert "4 stored blocks have other keys" in output(command("status", server=server))


def test_status_says_when_nothing_was_ever_saved(server, client):
    assert ask(client, contract()) == 0
    assert "check that an engine saves" in output(command("status", server=server))


def test_a_clients_text_is_neither_markup_nor_an_escape(server, client):
    store(client, contract(model="[/b]:bug:{x}", extra={"[red]": "\x1b[2J\nforged"}))
    ask(client, contract())
    text = output(command("status", server=server))
    assert "[/b]:bug:{x}@one" in text
    assert r"extra.[red]: asked unset, stored '\x1b[2J\nforged'" in text
    assert "\x1b" not in text


def test_status_fits_its_frame_with_many_large_contracts(server, client):
    for number in range(70):
        extra = {f"{name}{'😀' * 12}": f"{number}{'😀' * 12}" for name in range(50)}
        (store if number % 2 else ask)(client, contract(extra=extra))
    assert "and 6 more contracts" in output(command("status", server=server))


def test_status_finds_the_local_server_by_its_state_directory(server, monkeypatch):
    monkeypatch.setenv("GPUCACHE_STATE_DIR", str(server.state_dir))
    assert report(command("status", "--json"))["address"] == server.address


def test_status_with_no_server_says_how_to_name_one():
    assert "GPUCACHE_ADDRESS" in complaint(command("status"))


def test_status_needs_the_operate_permission(start_server):
    server = start_server(config='[[acl]]\nidentity="default"\ntenant="a"\npermissions=["read"]')
    assert "'operate'" in complaint(command("status", server=server))


def test_another_servers_credentials_get_one_line(server, start_server):
    flags = ["--address", server.address, "--credentials", start_server().credentials]
    line = complaint(command("status", *flags))
    assert "not trusted" in line and "GPUCACHE_SERVER_NAME" not in line
