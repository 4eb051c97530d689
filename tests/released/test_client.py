"""A released client works with today's server, and shares its blocks with today's client."""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpucache
from gpucache.cli.main import main
from gpucache.security.state_directory import State
from gpucache.testing import EmbeddedServer
from tests.released.engine import BLOCKS, Engine
from tests.released.history import extract
from tests.support.blocks import chain, contract_of, kv_for
from tests.support.members import Members
from tests.support.servers import eventually, status

HERE = Path(__file__).parent
COMMITS = sorted(path.parent.name for path in HERE.glob("*/interface.txt"))
ALL = [True] * BLOCKS
BEFORE_MEMBERS = "a1c5aa8"  # the last commit whose shards all stored only their own keys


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


@pytest.fixture(
    scope="module", params=[*COMMITS, pytest.param(BEFORE_MEMBERS, marks=pytest.mark.release)]
)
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


def test_a_released_client_gets_packed_blocks_unpacked(old, new):
    with EmbeddedServer("256MiB") as server:
        new.connect(server.address, server.credentials, "shared")
        new.pack()
        assert (new.save("packed"), status(server)["packed_blocks"]) == (BLOCKS, BLOCKS - 1)
        for path in ("shared", "tcp"):
            old.connect(server.address, server.credentials, path)
            assert (old.get("packed"), old.load("packed"), old.stats()["faults"]) == (ALL, ALL, {})


def test_both_versions_follow_a_fleet_through_the_epochs_that_either_publishes(old, new, tmp_path):
    fleet, ca = tmp_path / "fleet.toml", tmp_path / "ca"
    for words in (["init"], ["issue-shard", "a"], ["issue-shard", "b"]):
        assert main(["credentials", *words, "--state-dir", str(ca)]) == 0
    credentials = ca / "credentials" / "default.pem"
    for name in "ab":  # With the first release's certificates, shards store only their own keys.
        (ca / "shards" / f"{name}.pem").write_bytes(State(ca).authority().server_credentials())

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


def test_a_released_client_finds_and_invalidates_what_members_hold(old, new, tmp_path, monkeypatch):
    with Members(tmp_path) as fleet:
        for name in "abc":
            fleet.start(name, room="128MiB")
        fleet.apply("ab")
        old.connect(fleet.location, fleet.credentials, "tcp")
        monkeypatch.setenv("GPUCACHE_LOCAL", fleet.servers["a"].address)
        new.connect(fleet.location, fleet.credentials, "shared")
        assert (new.save("new"), old.put("old"), new.put("later")) == (BLOCKS,) * 3
        assert (old.lookup_async("new"), old.load("new"), new.get("old")) == (BLOCKS, ALL, ALL)
        assert (old.invalidate("old", 2), new.get("old")) == (1, ALL[:2])
        assert (new.put("old"), old.get("old")) == (BLOCKS, ALL)

        epoch = fleet.apply("abc").after.epoch
        eventually(lambda: old.lookup("absent") == 0 and old.stats()["epoch"] == epoch)
        assert (old.lookup("later"), old.get("later"), old.get("old")) == (BLOCKS, ALL, ALL)
        assert old.stats()["faults"].keys() <= {"stale_epoch"}
        assert new.stats()["tcp"] == 0


def start_released(checkout, fleet, home, name):
    pem = home / f"{name}.pem"
    pem.write_bytes(State(home).authority().server_credentials())
    flags = ["--name", name, "--membership", fleet.location, "--credentials", pem]
    flags += ["--state-dir", home / name, "--listen", "127.0.0.1:0", "--host-memory", "256MiB"]
    words = [sys.executable, "-m", "gpucache.cli.server", *flags]
    process = subprocess.Popen(words, cwd=checkout, stdout=subprocess.PIPE, text=True)
    fleet.callback(fleet.enter_context(process).kill)
    return process, process.stdout.readline().split()[1]


def test_a_released_shard_confirms_no_erasure_and_gets_no_block_that_must_go(
    checkout, new, tmp_path
):
    kind = contract_of(64 << 10)
    blocks = kv_for(kind, keys := chain(kind, 2))
    with Members(tmp_path) as fleet:
        _, address = start_released(checkout, fleet, tmp_path, "a")
        assert new.apply_membership(fleet.location, fleet.credentials, {"a": address}) == {}
        with gpucache.connect(fleet.location, fleet.credentials, timeout=60) as client:
            cache = client.cache(kind, packed=True)  # It is sent them raw.
            assert [cache.put(keys, blocks, label="x"), cache.put(keys, blocks, ttl_s=9)] == [0, 0]
            assert (client.erase("x"), cache.lookup(keys)) == (False, 0)
            assert (cache.put(keys, blocks, keep=True), cache.get(keys)) == (2, blocks)
            assert client.stats.faults == {"unsupported": 4}


@pytest.mark.release
def test_released_shards_are_upgraded_one_at_a_time_under_load(checkout, old, new, tmp_path):
    def exchange():
        """Whatever comes is right. A round is whole if each finds all that the other put."""
        for number in itertools.count():
            counts = old.put(f"old {number}"), new.save(f"new {number}")
            found = new.get(f"old {number}"), old.load(f"new {number}")
            assert all(map(all, found))
            if counts == (BLOCKS, BLOCKS) and found == (ALL, ALL):
                whole.release()
            if over.is_set():
                return

    def await_whole_rounds():
        while whole.acquire(blocking=False):
            pass
        for _ in range(3):
            eventually(lambda: whole.acquire(blocking=False) or load.done(), 60)

    whole, over = threading.Semaphore(0), threading.Event()
    with Members(tmp_path) as fleet, ThreadPoolExecutor(1) as thread:
        released = {name: start_released(checkout, fleet, tmp_path, name) for name in "abc"}
        addresses = {name: address for name, (_, address) in released.items()}
        assert old.apply_membership(fleet.location, fleet.credentials, addresses) == {}
        for engine in (old, new):
            engine.connect(fleet.location, fleet.credentials, "tcp")
        load = thread.submit(exchange)
        try:
            for name, (process, address) in released.items():
                await_whole_rounds()
                process.terminate()
                process.wait()
                fleet.start(name, address, room="256MiB")
            await_whole_rounds()
        finally:
            over.set()
        load.result()
        assert [fleet.peers(name)["not_members"] for name in "abc"] == [[]] * 3
        assert sum(fleet.peers(name)["fetched_blocks"] for name in "abc")
