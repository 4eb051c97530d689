import dataclasses
import json
from pathlib import Path

import pytest

import gpucache
from gpucache.cold.format import Kind
from gpucache.cold.keyring import Keyring
from gpucache.server import settings
from tests.cli.commands import command, output
from tests.cold.rig import CONTRACT, hits, put
from tests.support.blocks import chain
from tests.support.manual import text_of
from tests.support.servers import eventually

MANUAL = text_of("docs/cold.md")
KEYS = chain(CONTRACT, 4)


def cold(*words, status=0):
    result = command("cold", *words)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def config_of(place):
    (place.home / "config.toml").write_text(place.table())
    return ["--config", place.home / "config.toml"]


def test_orphans_go_only_when_asked_and_after_their_grace(place):
    whole, orphan = place.plant(KEYS), place.plant(KEYS, manifest=False)
    words = ["orphans", *config_of(place)]
    assert json.loads(cold(*words, "--delete", "--json"))["orphans"] == []
    eventually(lambda: f"payloads/{orphan}" in cold(*words, "--grace", 0))
    [listed] = json.loads(cold(*words, "--grace", 0, "--dry-run", "--json"))["orphans"]
    assert (listed["path"], listed["why"]) == (f"payloads/{orphan}", "no manifest")
    assert place.names(Kind.PAYLOAD) == {whole, orphan}
    assert "1 orphans" in cold(*words, "--grace", 0, "--delete")
    assert place.names(Kind.PAYLOAD) == place.names(Kind.MANIFEST) == {whole}


def test_a_store_that_refuses_ends_the_collection_with_one_line(bucket):
    bucket.proxy.spoil("LIST", "", "403")
    [line] = cold("orphans", *config_of(bucket), status=1).splitlines()
    assert "denied" in line


def test_a_running_server_follows_a_rotation_and_a_retirement(directory):
    old, server = directory.plant(KEYS), directory.start()
    words, client, later = config_of(directory), server.connect(), chain(CONTRACT, 4, "later")
    assert "key 2" in cold("rotate-key", *words)
    server.until(lambda cold: cold["key"] == 2)
    put(client, later)
    server.until(lambda cold: cold["written_blocks"] == 4)
    assert hits(client, KEYS[:1]) == 1
    assert cold("orphans", *words, "--grace", 0).startswith("0 orphans")
    cold("retire-keys", *words)
    server.until(lambda cold: cold["unreadable"] == {"unknown_key": 1})
    assert client.cache(CONTRACT).contains(KEYS[1:]) == [False] * 3
    shown = output(command("status", server=server))
    assert f"Cold tier {directory.location} is ready: 4 blocks in 1 packs" in shown
    assert "copy the newest file here" in shown
    assert cold("orphans", *words, "--grace", 0, "--delete").count(old) == 2
    assert hits(directory.start().connect(), later) == 4


def test_a_key_is_made_once_and_mistakes_change_nothing(tmp_path):
    path = tmp_path / "private" / "cold.key"
    assert "cannot read the cold key" in cold("rotate-key", "--state-dir", tmp_path, status=1)
    assert cold("make-key", "--state-dir", tmp_path) == f"{path}\n"
    keyring = Keyring.read(path)
    assert "exists already" in cold("make-key", "--key-file", path, status=1)
    assert Keyring.read(path) == keyring
    assert "no cold tier is named" in cold("orphans", status=1)
    assert "no directory" in cold("orphans", "--cold", tmp_path / "typo", status=1)
    for text in ("", "{}", '{"format": 2, "keys": {}}', "\xff"):
        path.write_text(text)
        assert "not a cold key file" in cold("rotate-key", "--key-file", path, status=1)
        assert path.read_text() == text


def load(tmp_path, text, **flags):
    (tmp_path / "config.toml").write_text(text)
    return settings.load(tmp_path / "config.toml", **flags).cold


def test_the_flag_replaces_only_the_location_and_a_path_starts_at_the_config(tmp_path):
    assert load(tmp_path, 'cold = "blocks"').location == str(tmp_path / "blocks")
    loaded = load(tmp_path, '[cold]\nlocation = "a"\nsize = "1GiB"', cold="s3://b/c")
    assert (loaded.location, loaded.size) == ("s3://b/c", 1 << 30)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('cold = "gs://bucket"', "s3://BUCKET/PREFIX"),
        ('cold = ""', "not a path"),
        ("cold = 3", "cold"),
        ('[cold]\nlocation = "d"\nsize = 100', "give a unit"),
        ('[cold]\nlocation = "d"\nendpoint = "http://127.0.0.1:1"', "is for S3"),
        ('[cold]\nlocation = "d"\nretention = 5', "retention_seconds"),
        ('[cold]\nlocation = "d"\ntimeout_seconds = 600', "timeout_seconds"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, said):
    with pytest.raises(gpucache.ConfigError, match=said):
        load(tmp_path, text)


def test_the_manuals_commands_run(reader):
    reader.places = {"/var/cache/gpucache": "cold", "FILE": "server.toml"}
    Path("server.toml").write_text('cold = "cold"')
    reader.follow("docs/cold.md")


def test_the_manual_has_every_setting_and_field(directory):
    names = [each.name for each in dataclasses.fields(settings.ColdSettings)]
    assert [name for name in (*names, *directory.start().cold()) if f"`{name}`" not in MANUAL] == []
