"""docs/fleet.md, followed step by step. Each of its machines is a loopback port."""

import json
import re
from pathlib import Path

import pytest

import gpucache
from tests.support.members import hits, key_owned, put
from tests.support.servers import eventually


def test_the_page_leads_from_a_trial_to_three_machines_and_changes_them(reader, monkeypatch):
    reader.places["/shared"] = str(Path.cwd())
    for copied in ("shards/a", "shards/b", "shards/c", "credentials/chat-engine"):
        Path(f"{Path(copied).name}.pem").symlink_to(f"ca/{copied}.pem")
    reader.follow("docs/fleet.md")
    with reader.names["client"] as client:
        check_the_machines(reader, client)
    monkeypatch.delenv("GPUCACHE_CREDENTIALS")
    check_the_trial_serves_and_ends_with_its_command(reader)


def check_the_trial_serves_and_ends_with_its_command(reader):
    process, snapshot = reader.trial_fleet
    keys = [key_owned(salt) for salt in range(16)]
    with gpucache.connect(snapshot, timeout=30) as client:
        assert all(put(client, key) and hits(client, key) for key in keys)
        shards = json.loads(reader.run(f"gpucache status --json --address {snapshot}"))["shards"]
        first, second = (shard["status"]["blocks"] for shard in shards)
        assert first and second and first + second == len(keys)
        process.terminate()
        assert process.wait(50) == 0
        eventually(lambda: client.stats.shards_down == 2)


def check_the_machines(reader, client):
    said, key = dict(reader.said), key_owned(abc="b")
    assert said["gpucache status"].count("serving") == 3
    moved = re.search(
        r"([\d.]+)% of the keys would move", said["gpucache cluster apply next.toml --dry-run"]
    )
    assert float(moved[1]) == pytest.approx(100 * 5 / 12, abs=1)  # b's keys, a quarter of a's
    assert f"Epoch 2 is published; {moved[1]}%" in said["gpucache cluster apply next.toml"]
    assert said["gpucache cluster show"] == Path("fleet.toml").read_text()
    eventually(lambda: not hits(client, key) and "has never hit" in reader.run("gpucache status"))
    eventually(lambda: put(client, key))
    assert hits(client, key)

    published, wanted = said["gpucache cluster show"], Path("next.toml").read_text()
    assert "already" in reader.run("gpucache cluster apply next.toml")
    assert "has a fleet already" in reader.run("gpucache cluster init shards.toml", 1)
    for text, cause in [
        (wanted.replace('"c"', '"a"'), "listed twice"),
        ("", "no shard"),
        (wanted.replace("epoch = 2", "epoch = 1"), "not newer"),
    ]:
        Path("wrong.toml").write_text(text)
        assert cause in reader.run("gpucache cluster apply wrong.toml", 1)
        assert Path("fleet.toml").read_text() == published

    Path("fleet.toml").unlink()
    assert "no snapshot" in reader.run("gpucache cluster apply next.toml", 1)
    reader.run("gpucache cluster init a/last-snapshot.toml")
    assert Path("fleet.toml").read_text() == published
    assert hits(client, key)
