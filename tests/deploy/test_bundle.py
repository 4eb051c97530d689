"""`gpucache cluster bundle`. Each machine is a loopback port."""

import re
import shlex
from pathlib import Path

import pytest

import gpucache
from gpucache.server import settings
from tests.deploy.api_server import free_ports
from tests.support.forked import ForkedServer
from tests.support.members import hits, key_owned, put
from tests.support.servers import eventually

BUNDLE = "gpucache cluster bundle hosts.txt --state-dir fleet"


def files_in(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


def start(reader, port):
    """Serves from a bundle as it lies, but on loopback and with a socket of its own."""
    bundle = Path(f"fleet/bundles/127.0.0.1-{port}").absolute()
    lines = (bundle / "config.toml").read_text().splitlines(keepends=True)
    config = "".join(each for each in lines if not each.startswith(("socket", "metrics")))
    config = config.replace('"shard.pem', f'"{bundle}/shard.pem')
    config = config.replace('"fleet.toml', f'"{bundle}/fleet.toml')
    reader.enter_context(ForkedServer("16MiB", config=config, listen=f"127.0.0.1:{port}"))
    text = (bundle / "engine.env").read_text().replace("/etc/gpucache", str(bundle))
    variables = dict(each.split("=", 1) for each in shlex.split(text))
    given = {name.removeprefix("GPUCACHE_").lower(): each for name, each in variables.items()}
    return reader.enter_context(gpucache.connect(**given, timeout=30))


def test_bundles_make_a_fleet_and_a_second_run_adds_a_machine(reader, monkeypatch):
    first, second = free_ports(2)
    Path("hosts.txt").write_text(f"127.0.0.1:{first}\n")
    reader.run(BUNDLE)
    before, one = files_in(f"fleet/bundles/127.0.0.1-{first}"), start(reader, first)
    key = key_owned()
    assert put(one, key)

    Path("hosts.txt").write_text(f"# two\n127.0.0.1:{first}\n\n127.0.0.1:{second}  # new\n")
    apply = reader.run(BUNDLE).splitlines()[-1]
    assert files_in(f"fleet/bundles/127.0.0.1-{first}") == before
    assert files_in(f"fleet/bundles/127.0.0.1-{second}")["cold.key"] == before["cold.key"]
    other = start(reader, second)
    assert "Epoch 2 is published" in reader.run(apply)
    eventually(lambda: hits(other, key))
    assert "apply" not in reader.run(BUNDLE)
    assert b"epoch = 2" in files_in(f"fleet/bundles/127.0.0.1-{first}")["fleet.toml"]
    monkeypatch.setenv("GPUCACHE_STATE_DIR", "fleet")
    assert reader.run("gpucache status").count("serving") == 2


def test_a_second_run_names_each_key_that_it_replaces_and_each_bundle_that_is_left_over(reader):
    Path("hosts.txt").write_text("a\nb\nc\n")
    assert len(reader.run(BUNDLE).splitlines()) == 3
    Path("fleet/credentials/engine.pem").unlink(), Path("fleet/shards/b.pem").unlink()
    Path("hosts.txt").write_text("a\nb\nd\n")
    said = reader.run(BUNDLE)
    assert re.findall(r"(\w+) has a new key", said) == ["engine", "b"]
    assert re.findall(r"bundles/(\w+) is for no machine", said) == ["c"]


def test_the_manual_s_bundles_are_private_and_lack_the_ca_s_and_the_operator_s_keys(reader):
    reader.follow("docs/deploying.md#a-fleet-from-a-list-of-hosts")
    assert sorted(each.name for each in Path("fleet/bundles").iterdir()) == [
        "cache-a",
        "cache-b",
        "cache-c",
    ]
    bundle = Path("fleet/bundles/cache-b")
    loaded = settings.load(bundle / "config.toml")
    assert (loaded.name, loaded.listen, loaded.host_memory) == ("cache-b", "0.0.0.0:7380", 64 << 30)
    assert {each.stat().st_mode & 0o077 for each in (bundle, *bundle.iterdir())} == {0}
    for secret in ("private/ca.pem", "credentials/default.pem", "shards/cache-a.pem"):
        key = Path("fleet", secret).read_bytes().partition(b"-----END")[0]
        assert not any(key in each for each in files_in(bundle).values())


def test_a_shared_snapshot_and_more_settings_reach_every_bundle(reader):
    Path("hosts.txt").write_text("[2001:db8::1]\nCache-A:7400\n", "utf-16")
    Path("more.toml").write_text('metrics = "0.0.0.0:9000"\n[cold]\nlocation = "s3://kv/a"')
    reader.run(f"{BUNDLE} --membership 'our fleet.toml' --config more.toml")
    shared = str(Path("our fleet.toml").absolute())
    assert gpucache.ControlPlane(shared).snapshot().epoch == 1
    for name, listen in (("2001-db8--1", "[::]:7380"), ("cache-a-7400", "0.0.0.0:7400")):
        loaded = settings.load(Path("fleet/bundles", name, "config.toml"))
        assert (loaded.listen, loaded.membership) == (listen, shared)
        assert (loaded.metrics, loaded.cold.location) == ("0.0.0.0:9000", "s3://kv/a")
        files = files_in(f"fleet/bundles/{name}")
        assert f"GPUCACHE_ADDRESS={shared}" in shlex.split(files["engine.env"].decode())
        assert "fleet.toml" not in files
    Path(shared).write_text(Path(shared).read_text().replace("weight = 1", "weight = 2"))
    assert "apply" not in reader.run(f"{BUNDLE} --membership 'our fleet.toml'")
    assert "give the same --membership" in reader.run(BUNDLE, 1)


@pytest.mark.parametrize(
    ("hosts", "config", "cause"),
    [
        ("# none", "", "no shard"),
        ("a\nA", "", "listed twice"),
        ("a\nb c", "", "line 2: 'b c' is not a host"),
        ("[db]\na", "", "line 1: '[db]' is a heading"),
        ("../a", "", "is not a host"),
        ("0.0.0.0", "", "no client can dial"),
        (f"{'a' * 40}.{'b' * 40}", "", "line 1: a shard's name is up to 63"),
        ("a", 'listen = "a:1"', "each bundle sets itself"),
        ("a", "host_memry = 1", "unknown key"),
        ("a", 'host_memory = "1GiB"', "only one of them"),
        ("a", "acl = []", "needs entries for 'default' and 'engine'"),
        ("a", "[tenants.default]", "needs the ACL"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(reader, hosts, config, cause):
    Path("hosts.txt").write_text(hosts), Path("more.toml").write_text(config)
    assert cause in reader.run(f"{BUNDLE} --config more.toml --host-memory 1GiB", 1)
    assert not Path("fleet").exists()
