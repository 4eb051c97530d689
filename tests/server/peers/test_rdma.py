"""Fetches by RDMA between real members, and what becomes of keys, fills and pairs in trouble."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpucache.contract import encode
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import array_at
from gpucache.security import credentials
from gpucache.security.acl import MEMBER_PREFIX
from gpucache.security.revocations import Revocation
from gpucache.security.state_directory import State
from gpucache.transport.rdma import trial
from gpucache.transport.rdma.environment import environment_for
from gpucache.transport.rdma.regions import Regions, scratch_region
from gpucache.transport.wire import messages as m
from tests.support.blocks import blocks_for, chain, contract_of, kv_for
from tests.support.members import Members, stopped
from tests.support.servers import eventually, freeze, operate
from tests.support.wire import TIMEOUT_S, Wire, refusal

pytestmark = pytest.mark.rdma
MIB = 1 << 20
CONTRACT = contract_of(2 * MIB)


class Fleet(Members):
    """Blocks are put beside a and read beside b. The member c has no RDMA."""

    def __init__(self, home, names="ab", more="", gpu="0"):
        super().__init__(home)
        self.home, self._chains = home, 0
        for name in names:
            self.start(name, more=more, room="64MiB", rdma=name != "c", gpu=gpu)
        self.apply(names)
        self.await_tables(names)

    def put(self, count=4, name="a", contract=CONTRACT):
        self._chains += 1
        keys = chain(contract, count, self._chains)
        with self.connect(local=self.servers[name].address) as client:
            cache, blocks = client.cache(contract), blocks_for(contract, keys)
            # Room that other sizes had is free only once NIXL has let go of it.
            eventually(lambda: cache.put(keys, blocks) == count, 120)
        return keys

    def get(self, keys, name="b", contract=CONTRACT):
        """Returns how many blocks the member brought by RDMA and by lanes."""
        before = self.peers(name)
        with Wire(self.servers[name]) as wire:
            wire.pin(contract, keys, wait_ms=m.MAX_WAIT_MS)
            eventually(lambda: not self.peers(name)["fetching_bytes"], 120)
            held = [*wire.contains(contract, keys), False].index(False)
            assert not held or wire.get(contract, keys[:held]) == blocks_for(contract, keys[:held])
        after, ways = self.peers(name), ("rdma_bytes_received", "tcp_bytes_received")
        return tuple((after[way] - before[way]) / contract.block_bytes for way in ways)

    def nixl(self, name, role):
        return SimpleNamespace(
            pid=eventually(lambda: self.peers(name)["rdma"]["pids"].get(role), 120)
        )

    def await_rdma(self, blocks=1):
        """32 blocks fill a, so that b then has the keys of all its segments."""
        eventually(lambda: self.get(self.put(blocks)) == (blocks, 0), 120)

    def as_member(self, name="b"):
        wire = Wire(self.servers["a"], self.home / f"shards/{name}.pem", hello=False)
        wire.epoch = self.plane.snapshot().epoch
        wire.welcome = wire.ask(m.Hello(wire.client, wire.epoch))
        return wire


def fetch(wire, keys):
    return wire.ask(
        m.Fetch(1, encode(CONTRACT), b"".join(keys), epoch=wire.epoch, tenant="default")
    )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("rdma"), "abc") as fleet:
        yield fleet


@contextlib.contextmanager
def holding_a_key(fleet):
    """Gives a function that reads a block of a with b's key, as a member that kept it could."""
    (key,), regions = fleet.put(1), Regions()
    with contextlib.ExitStack() as stack:
        with fleet.as_member() as wire:
            granted = fetch(wire, [key])
            (segment,), (offset,) = map(m.unpack_numbers, (granted.segments, granted.offsets))
            given = wire.ask(m.AskKey(int(segment), m.MAX_WAIT_MS))
        regions.add(target := stack.enter_context(scratch_region(trial.TARGET, 2 * MIB)))
        reader = stack.enter_context(trial.running(environment_for(()), regions))
        here = reader.register(target.id).result(trial.START_S).address
        reader.learn(given.metadata).result(TIMEOUT_S)

        def read():
            run = np.array([[here, given.address + offset, 2 * MIB]])
            reader.read(given.agent, run, on_gpu=False)[0].result(trial.START_S)
            return array_at(target.address, 2 * MIB).tobytes()

        assert [read()] == blocks_for(CONTRACT, [key])
        yield read


def test_blocks_of_both_forms_come_by_rdma_alone_and_status_names_the_transport(fleet):
    fleet.await_rdma()
    blocks = kv_for(CONTRACT, keys := chain(CONTRACT, 20, "forms"), wild=[0, 7, 8])
    (a, b), before = (fleet.servers[name].address for name in "ab"), fleet.peers("b")
    sent = fleet.peers("a")["rdma_bytes_sent"]
    with fleet.connect(local=a) as writer, fleet.connect(local=b) as reader:
        eventually(lambda: writer.cache(CONTRACT, packed=True).put(keys, blocks) == 20)
        while fleet.peers("b")["copied_blocks"] < before["copied_blocks"] + 20:
            assert reader.cache(CONTRACT).get(keys) == blocks  # b may lack room at first.
        assert reader.stats.unverified_blocks == 0
    peers, stored_bytes = fleet.peers("b"), 3 * 2 * MIB + 17 * 256 * 6240
    assert peers["rdma_bytes_received"] - before["rdma_bytes_received"] == stored_bytes
    assert fleet.peers("a")["rdma_bytes_sent"] - sent == stored_bytes
    assert peers["tcp_bytes_received"] == before["tcp_bytes_received"]
    transport = "tcp/lo" if os.environ.get("UCX_TLS") == "tcp" else "rc_"
    assert peers["rdma_transport"].startswith(transport)
    allocated = fleet.status("a")["tiers"]["host"]["allocated_bytes"]
    eventually(lambda: fleet.peers("a")["rdma"]["registered_bytes"] == allocated)


def test_thousands_of_scattered_blocks_come_whole(fleet):
    contract = contract_of(4099, block_tokens=1)
    keys = fleet.put(3000, contract=contract)
    assert fleet.get(keys[::-1], contract=contract) == (3000, 0)


def test_members_with_and_without_it_mix(fleet):
    assert fleet.get(fleet.put(name="c")) == fleet.get(fleet.put(), name="c") == (0, 4)
    assert fleet.peers("b")["rdma"]["on_lanes"] == [
        f"{fleet.servers['c'].address}: it does not offer RDMA"
    ]
    assert fleet.peers("c")["rdma"] is None


def test_no_client_gets_a_key_or_hears_of_the_agent(fleet):
    keys = fleet.put()
    with Wire(fleet.servers["a"]) as operator:
        operator.attach()
        assert operator.pin(CONTRACT, keys, shared=True).agent == ""
        for request in (m.AskKey(0), m.AskKey(1), m.ConfirmRead(1, 0, 1)):
            assert refusal(operator.ask(request)) is Cause.DENIED
        operator.release()
    for role in ("serving", "reading"):
        names = Path(f"/proc/{fleet.nixl('a', role).pid}/environ").read_bytes()
        assert b"UCX_RCACHE_ENABLE=n" in names and b"GPUCACHE_" not in names


def test_a_read_is_confirmed_once_and_only_while_its_pin_is_live(fleet):
    with fleet.as_member() as wire:
        assert fetch(wire, fleet.put()).count == 4
        assert wire.ask(m.ConfirmRead(1, 0, 2)) == m.Counted(2)
        for first, count in ((1, 1), (3, 2), (2, 0)):
            assert refusal(wire.ask(m.ConfirmRead(1, first, count))) is Cause.INVALID
        wire.ask(m.ReleaseCancel(wire.welcome.generation, m.pack_numbers([1])))
        assert refusal(wire.ask(m.ConfirmRead(1, 2, 2))) is Cause.LEASE_LOST
        assert wire.ask(m.AskKey(2**62)).metadata == b""


def test_a_read_that_outlives_its_pin_is_thrown_away_and_holds_its_fill_meanwhile(tmp_path):
    with Fleet(tmp_path, more="leases.seconds = 1") as fleet, ThreadPoolExecutor() as threads:
        fleet.await_rdma()
        keys, reading = fleet.put(), fleet.nixl("b", "reading")
        with stopped(reading):
            got = threads.submit(fleet.get, keys)
            eventually(lambda: fleet.status("b")["tiers"]["host"]["quarantined_bytes"])
            eventually(lambda: not fleet.status("a")["leases"])
        by_rdma, by_lanes = got.result()
        assert by_rdma > 0 == by_lanes
        assert fleet.peers("b")["fetched_blocks"] == fleet.peers("b")["copied_blocks"] == 1
        assert fleet.status("b")["tiers"]["host"]["quarantined_bytes"] == 0
        assert fleet.nixl("b", "reading") == reading


def test_a_read_that_stalls_ends_its_process_and_then_comes_by_lanes(fleet):
    fleet.await_rdma(blocks=32)
    freeze(reading := fleet.nixl("b", "reading"))
    assert fleet.get(fleet.put()) == (0, 4)
    assert not Path(f"/proc/{reading.pid}").exists()
    assert any("no answer" in each for each in fleet.peers("b")["rdma"]["on_lanes"])
    fleet.await_rdma()
    assert not any("no answer" in each for each in fleet.peers("b")["rdma"]["on_lanes"])


@pytest.mark.parametrize("dies", ["its NIXL process", "the whole holder"])
def test_a_death_in_mid_read_costs_at_most_a_miss(fleet, dies):
    fleet.await_rdma(blocks=32)
    keys, serving = fleet.put(), fleet.nixl("a", "serving")
    with ThreadPoolExecutor() as threads, stopped(fleet.nixl("b", "reading")):
        got = threads.submit(fleet.get, keys)
        eventually(lambda: fleet.status("b")["tiers"]["host"]["filling_bytes"])
        if dies == "the whole holder":
            fleet.kill("a")
        else:
            os.kill(serving.pid, signal.SIGKILL)
        eventually(lambda: not running(serving.pid))
    if dies == "the whole holder":
        fleet.restart("a", room="64MiB", rdma=True)
    assert got.result() == (0, 0 if dies == "the whole holder" else 4)
    assert fleet.status("b")["leases"] == 0


def test_a_pair_whose_read_ends_the_reading_process_is_blamed_until_it_leaves(tmp_path):
    with Fleet(tmp_path) as fleet, ThreadPoolExecutor() as threads:
        fleet.await_rdma()
        keys, reading = fleet.put(), fleet.nixl("b", "reading")
        freeze(reading)
        got = threads.submit(fleet.get, keys)
        eventually(lambda: fleet.status("b")["tiers"]["host"]["filling_bytes"])
        os.kill(reading.pid, signal.SIGKILL)
        assert got.result() == (0, 4)
        assert "process has ended" in fleet.peers("b")["rdma"]["on_lanes"][0]
        fleet.await_rdma()
        reading = fleet.nixl("b", "reading")
        fleet.apply("b")
        eventually(lambda: not running(reading.pid))
        assert fleet.peers("b")["rdma"]["on_lanes"] == []


def running(pid):
    """A process shows as a zombie while its other threads exit, and its keys work until then."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return "zombie" not in status or "Threads:\t1\n" not in status
    return False


def test_a_retired_segment_loses_its_key_though_a_stuck_client_still_maps_it(fleet):
    fleet.put(32)
    with holding_a_key(fleet) as read, Wire(fleet.servers["a"]) as stuck:
        attachment = stuck.attach()
        eventually(lambda: fleet.peers("a")["rdma"]["registered_bytes"] == 64 * MIB)
        for segment in range(1, 200):
            attachment.want(segment)
        operate(fleet.servers["a"], m.CutOff(stuck.name))
        maps = Path(f"/proc/{fleet.nixl('a', 'serving').pid}/maps")
        eventually(lambda: "memfd:gpucache" not in maps.read_text())
        with pytest.raises(Fault, match="DISCONNECT"):
            read()
        attachment.tell(m.Detach())
    assert fleet.status("a")["tiers"]["host"]["blocks"] == 0


@pytest.mark.parametrize("how", ["removed", "revoked"])
def test_a_member_that_loses_its_access_loses_its_keys(tmp_path, how):
    more = f'revocations = "{State(tmp_path).revocations_file}"'
    with Fleet(tmp_path, "a", more) as fleet:
        fleet.start("b", rdma=False)
        fleet.start("c", rdma=False)
        fleet.apply("abc")
        with holding_a_key(fleet) as read:
            serving = fleet.nixl("a", "serving")
            fleet.apply("ab")  # c has no keys, so its leaving voids none.
            assert read() and fleet.nixl("a", "serving") == serving
            if how == "removed":
                fleet.apply("a")
            else:
                credentials.revoke(State(tmp_path), Revocation(MEMBER_PREFIX + "b", None))
            eventually(lambda: not running(serving.pid))
            with pytest.raises(Fault, match="DISCONNECT"):
                read()


@pytest.mark.gpu
def test_blocks_on_the_holder_s_gpu_are_read_too_and_a_suspend_still_frees_it(tmp_path):
    def promoted(count):
        keys, before = fleet.put(count), fleet.status("a")["promoted_blocks"]
        with Wire(fleet.servers["a"]) as wire:
            wire.get(CONTRACT, keys)
        eventually(lambda: fleet.status("a")["promoted_blocks"] == before + count)
        return keys

    def change(request, phase):
        operate(fleet.servers["a"], request)
        eventually(lambda: fleet.status("a")["suspension"]["phase"] == phase)

    with Fleet(tmp_path, gpu="32MiB") as fleet:
        fleet.await_rdma()
        assert fleet.get(promoted(4) + fleet.put(2) + promoted(3)) == (9, 0), fleet.peers("b")
        later, serving = promoted(4), fleet.nixl("a", "serving")
        change(m.Suspend(30_000), "suspended")
        assert not running(serving.pid)
        fleet.await_rdma()
        change(m.Resume(30_000), "serving")
        assert fleet.get(later) == (4, 0)
