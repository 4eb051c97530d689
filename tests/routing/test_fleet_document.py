"""docs/fleet.md, followed step by step. Each of its machines is a loopback port."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpucache
from gpucache.cli.main import main
from tests.support.members import hits, key_owned, put
from tests.support.servers import eventually

TEXT = (Path(__file__).parents[2] / "docs/fleet.md").read_text()
TRIAL, *STEPS = re.findall(r"```(sh|toml|python)\n(.*?)```", TEXT, re.DOTALL)


class Operator(contextlib.ExitStack):
    def __init__(self, capsys, monkeypatch):
        super().__init__()
        self._capsys, self._monkeypatch = capsys, monkeypatch
        self.places = {"/shared": os.getcwd()}
        self.said, self.names = {}, {}

    def start(self, module, *words):
        """Returns the process, and the rest of its ready line."""
        process = subprocess.Popen([sys.executable, "-m", module, *words], stdout=subprocess.PIPE)
        self.enter_context(process)
        self.callback(process.terminate)
        word, _, where = process.stdout.readline().decode().strip().partition(" ")
        assert word == "ready"
        return process, where

    def run(self, line, status=0):
        self._capsys.readouterr()
        assert main(shlex.split(line)[1:]) == status, self._capsys.readouterr().err
        return self._capsys.readouterr()[status]

    def follow(self, kind, text):
        for written, here in self.places.items():
            text = text.replace(written, here)
        if kind == "toml":
            Path(text.split()[1]).write_text(text)
        elif kind == "python":
            shutil.copy("ca/credentials/chat-engine.pem", ".")
            exec(text, self.names)
            self.enter_context(self.names["client"])
        else:
            for line in text.splitlines():
                self._type(line)

    def _type(self, line):
        program, *words = shlex.split(line, comments=True)
        if program == "export":
            for word in words:
                self._monkeypatch.setenv(*word.split("="))
        elif program == "gpucache-server":
            name = words[words.index("--name") + 1]
            shutil.copy(f"ca/shards/{name}.pem", ".")
            here = ["--listen", "127.0.0.1:0", "--state-dir", name, "--host-memory", "16MiB"]
            _, self.places[f"cache-{name}:7380"] = self.start("gpucache.cli.server", *words, *here)
        else:
            self.said[" ".join(words)] = self.run(line)


@pytest.fixture
def operator(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Operator(capsys, monkeypatch) as operator:
        yield operator


def test_a_trial_fleet_serves_and_ends_with_its_command(operator):
    process, snapshot = operator.start("gpucache.cli.main", *shlex.split(TRIAL[1])[1:])
    keys = [key_owned(salt) for salt in range(16)]
    with gpucache.connect(snapshot, timeout=30) as client:
        assert all(put(client, key) and hits(client, key) for key in keys)
        shards = json.loads(operator.run(f"gpucache status --json --address {snapshot}"))["shards"]
        first, second = (shard["status"]["blocks"] for shard in shards)
        assert first and second and first + second == len(keys)
        process.terminate()
        assert process.wait(50) == 0
        eventually(lambda: client.stats.shards_down == 2)


def test_the_page_leads_from_nothing_to_three_machines_and_changes_them(operator):
    for step in STEPS:
        operator.follow(*step)
    said, client, key = operator.said, operator.names["client"], key_owned(abc="b")
    assert said["status"].count("serving") == 3
    moved = re.search(
        r"([\d.]+)% of the keys would move", said["cluster apply next.toml --dry-run"]
    )
    assert float(moved[1]) == pytest.approx(100 * 5 / 12, abs=1)  # b's keys, a quarter of a's
    assert f"Epoch 2 is published; {moved[1]}%" in said["cluster apply next.toml"]
    assert said["cluster show"] == Path("fleet.toml").read_text()
    eventually(lambda: not hits(client, key) and "has never hit" in operator.run("gpucache status"))
    eventually(lambda: put(client, key))
    assert hits(client, key)

    published, wanted = said["cluster show"], Path("next.toml").read_text()
    assert "already" in operator.run("gpucache cluster apply next.toml")
    assert "has a fleet already" in operator.run("gpucache cluster init shards.toml", 1)
    for text, cause in [
        (wanted.replace('"c"', '"a"'), "listed twice"),
        ("", "no shard"),
        (wanted.replace("epoch = 2", "epoch = 1"), "not newer"),
    ]:
        Path("wrong.toml").write_text(text)
        assert cause in operator.run("gpucache cluster apply wrong.toml", 1)
        assert Path("fleet.toml").read_text() == published

    Path("fleet.toml").unlink()
    assert "no snapshot" in operator.run("gpucache cluster apply next.toml", 1)
    operator.run("gpucache cluster init a/last-snapshot.toml")
    assert Path("fleet.toml").read_text() == published
    assert hits(client, key)
