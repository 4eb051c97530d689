"""A released client works with today's server, and shares its blocks with today's client."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucache.cli.main import main
from gpucache.testing import EmbeddedServer
from tests.released.engine import BLOCKS, Engine
from tests.released.history import extract
from tests.support.servers import eventually

HERE = Path(__file__).parent
COMMITS = sorted(path.parent.name for path in HERE.glob("*/interface.txt"))
ALL = [True] * BLOCKS


class ReleasedEngine:
    """Has the methods of `Engine`, and runs them in the process that has the release."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def _call(self, *call):
        print(json.dumps(call, default=str), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the released client failed in {call}; its traceback is on stderr"
        return json.loads(answer)


@pytest.fixture(scope="module", params=COMMITS)
def checkout(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    extract(request.param, folder)
    return folder


@pytest.fixture
def old(checkout):
    # The release's files are compiled once, into the folder that holds them.
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, HERE / "engine.py"], env=environment, **pipes
    ) as process:
        engine = ReleasedEngine(process)
        assert Path(engine.source()).is_relative_to(checkout)
        yield engine


@pytest.fixture
def new():
    with contextlib.closing(Engine()) as engine:
        yield engine


def test_each_version_reads_what_the_other_wrote_by_either_path(old, new):
    with EmbeddedServer("256MiB") as server:
        for path, other_path in (("shared", "tcp"), ("tcp", "shared")):
            for engine in (old, new):
                engine.connect(server.address, server.credentials, path)
            for name, writer, reader in (("old", old, new), ("new", new, old)):
                buffers, pages = f"{name} buffers by {path}", f"{name} pages by {path}"
                assert (reader.lookup(buffers), reader.get(buffers)) == (0, [])
                assert (writer.put(buffers), writer.save(pages)) == (BLOCKS, BLOCKS)
                assert (reader.lookup(buffers), reader.lookup_async(pages)) == (BLOCKS, BLOCKS)
                assert (reader.load(buffers), reader.get(pages)) == (ALL, ALL)
                assert reader.invalidate(buffers, 5) == 1
                assert writer.contains(buffers) == [at != 5 for at in range(BLOCKS)]
                assert writer.get(buffers) == ALL[:5]
            stats = old.stats()
            moved_bytes = (4 * BLOCKS + 5) * (2 << 20)
            assert (stats[path], stats[other_path], stats["faults"]) == (moved_bytes, 0, {})


def test_both_versions_follow_a_fleet_through_the_epochs_that_either_publishes(old, new, tmp_path):
    fleet, ca = tmp_path / "fleet.toml", tmp_path / "ca"
    for words in (["init"], ["issue-shard", "a"], ["issue-shard", "b"]):
        assert main(["credentials", *words, "--state-dir", str(ca)]) == 0
    credentials = ca / "credentials" / "default.pem"

    def shard(name):
        config = f'name = "{name}"\nmembership = "{fleet}"\ncredentials = "{ca}/shards/{name}.pem"'
        return EmbeddedServer("128MiB", config=config)

    def publish(epoch, publisher, **shards):
        addresses = {name: server.address for name, server in shards.items()}
        assert publisher.apply_membership(fleet, credentials, addresses) == {}
        if epoch == 1:
            old.connect(fleet, credentials, "tcp")
            new.connect(fleet, credentials, "shared")
        for engine in (old, new):
            eventually(lambda e=engine: e.lookup("absent") == 0 and e.stats()["epoch"] == epoch)

    with shard("a") as a, shard("b") as b:
        publish(1, new, a=a)
        assert (old.put("first"), new.get("first")) == (BLOCKS, ALL)

        publish(2, old, a=a, b=b)
        kept_by_a = old.contains("first")
        assert set(kept_by_a) == {True, False}
        assert new.contains("first") == kept_by_a
        assert (old.put("first"), new.load("first")) == (BLOCKS, ALL)
        assert (new.save("second"), old.get("second")) == (BLOCKS, ALL)

        publish(3, new, b=b)
        assert old.contains("first") == [not each for each in kept_by_a]
        assert (new.put("first"), old.load("first")) == (BLOCKS, ALL)
        assert (old.invalidate("first", 2), new.get("first")) == (1, ALL[:2])
        assert old.stats()["faults"].keys() <= {"stale_epoch"}
