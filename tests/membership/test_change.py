"""An operator's changes, to real shards over real sockets."""

import contextlib

import pytest

import gpucache
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.membership.change import (
    AskShards,
    SwapSnapshot,
    change_membership,
)
from gpucache.membership.opening import open_directory
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer
from tests.support.blocks import blocks_for
from tests.support.members import CONTRACT, hits, put, stopped
from tests.support.servers import eventually
from tests.support.wire import Wire, refusal


@pytest.fixture
def client(fleet):
    with fleet.connect() as client:
        yield client


def epoch_of(fleet):
    return fleet.plane.snapshot().epoch


def prompt_a_read(fleet, name):
    """Makes a shard read the directory before its next poll, and returns its membership."""
    with Wire(fleet.servers[name]) as wire:
        assert refusal(wire.ask(m.Lookup([encode(CONTRACT)], b"", 1 << 40))) is Cause.SHARD_BEHIND
    return fleet.membership(name)


def stop_before(fleet, change, last):
    """Drives a change until its step of kind `last`, and returns a function that finishes it."""
    step = next(change)
    while not isinstance(step, last):
        step = change.send(fleet.plane._perform(step))

    def finish(step=step):
        try:
            while True:
                step = change.send(fleet.plane._perform(step))
        except StopIteration as end:
            return end.value

    return finish


@pytest.mark.plain_shards
def test_a_new_shard_costs_the_blocks_that_it_takes_and_no_others(fleet, client, new_key):
    moves, stays = new_key(ab="a", abc="c"), new_key(ab="a", abc="a")
    assert put(client, moves) and put(client, stays)
    change = fleet.apply("abc")
    assert (change.untold, change.moved_share) == ({}, pytest.approx(1 / 3, abs=0.01))
    eventually(lambda: client.stats.epoch == change.after.epoch)
    assert (hits(client, moves), hits(client, stays)) == (False, True)
    assert put(client, moves) and hits(client, moves)


def test_a_stale_epoch_is_refused_only_once_a_newer_one_is_published(fleet, new_key):
    key, old = new_key(ab="a", abc="a"), epoch_of(fleet)
    with Wire(fleet.servers["a"]) as wire:
        wire.put(CONTRACT, [key])
        finish = stop_before(fleet, change_membership(fleet.named("abc")), SwapSnapshot)
        assert fleet.membership("a")["fenced"]
        assert wire.pin(CONTRACT, [key], epoch=old).count == 1
        finish()
        for reply in (
            wire.pin(CONTRACT, [key], epoch=old),
            wire.reserve(CONTRACT, [key], epoch=old),
            wire.ask(m.Lookup([encode(CONTRACT)], key, old)),
            wire.ask(m.Invalidate(encode(CONTRACT), key, old)),
        ):
            assert refusal(reply) is Cause.STALE_EPOCH
        assert wire.pin(CONTRACT, [key], epoch=old + 1).count == 1
        assert f"epoch = {old + 1}".encode() in wire.ask(m.ReadSnapshot()).snapshot


def test_a_client_that_cannot_read_the_directory_learns_from_the_refusal(fleet, new_key, tmp_path):
    key, frozen = new_key(ab="a", abc="a"), tmp_path / "copy.toml"
    assert open_directory(frozen)._publish(fleet.plane.snapshot())
    with gpucache.connect(frozen, fleet.credentials, timeout=30) as client:
        assert put(client, key)
        epoch = fleet.apply("abc").after.epoch
        eventually(lambda: hits(client, key))
        assert client.stats.epoch == epoch


def test_a_failed_fence_leaves_the_old_epoch_with_its_fills(fleet, server, new_key):
    key, before = new_key(ab="a", abc="c"), fleet.plane.snapshot()
    impostors = {
        "not trusted": gpucache.Member("c", server.address),
        "that server is c, not 'd'": gpucache.Member("d", fleet.servers["c"].address),
    }
    with Wire(fleet.servers["a"]) as wire:
        assert wire.reserve(CONTRACT, [key], epoch=before.epoch).count == 1
        for why, impostor in impostors.items():
            with pytest.raises(gpucache.Unavailable, match=f"epoch {before.epoch} stands.*{why}"):
                fleet.plane.apply_membership([*fleet.named("ab"), impostor])
        assert fleet.plane.snapshot() == before
        assert wire.lane().write(1, blocks_for(CONTRACT, [key])) is Answer.OK
        assert wire.commit(1) == m.Counted(1)
        assert wire.pin(CONTRACT, [key], epoch=before.epoch).count == 1


def test_a_dead_shard_stops_every_batch_but_one_that_removes_it(fleet, client, new_key):
    key = new_key(abd="d")
    fleet.start("d")
    epoch = fleet.apply("abd").after.epoch
    fleet.kill("d")
    with pytest.raises(gpucache.Unavailable, match=r"failed at d \(cannot reach"):
        fleet.apply("abcd")
    change = fleet.apply("ab")
    assert (change.after.epoch, change.untold) == (epoch + 1, {})
    eventually(lambda: put(client, key))
    assert hits(client, key)


@pytest.mark.parametrize("overtaken_at", [AskShards, SwapSnapshot])
def test_of_two_operators_at_once_one_is_told_that_nothing_was_applied(fleet, overtaken_at):
    slower = stop_before(fleet, change_membership(fleet.named("abc")), overtaken_at)
    won = fleet.apply("ac").after
    with pytest.raises(gpucache.ConfigError, match=f"someone else .* to epoch {won.epoch}"):
        slower()
    assert fleet.plane.snapshot() == won
    assert [fleet.membership(name)["epoch"] for name in "abc"] == [won.epoch] * 3
    assert fleet.membership("b")["share"] == 0


def test_two_operators_with_the_same_batch_both_succeed_with_one_epoch(fleet):
    slower = stop_before(fleet, change_membership(fleet.named("abc")), SwapSnapshot)
    assert fleet.apply("abc").after == slower().after == fleet.plane.snapshot()


@pytest.mark.parametrize("steps_done", [1, 2, 3])
def test_a_change_that_dies_after_any_step_can_be_run_again(fleet, client, new_key, steps_done):
    key, epoch = new_key(ab="b", abc="b"), epoch_of(fleet) + 1
    assert put(client, key)
    change, answer = change_membership(fleet.named("abc"), epoch), None
    for _ in range(steps_done):
        answer = fleet.plane._perform(change.send(answer))
    eventually(lambda: hits(client, key))
    assert fleet.apply("abc", epoch=epoch).after.epoch == epoch
    assert [fleet.membership(name)["epoch"] for name in "abc"] == [epoch] * 3


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_block_invalidated_while_its_slot_was_away_stays_gone(fleet, client, new_key, is_stopped):
    key, directory = new_key(ab="a", bc="c"), open_directory(fleet.location)

    def move_to(names):
        snapshot = gpucache.Snapshot(epoch_of(fleet) + 1, fleet.named(names))
        assert directory._publish(snapshot) if is_stopped else fleet.apply(names)
        eventually(lambda: client.stats.epoch == snapshot.epoch)

    assert put(client, key)
    # While it is stopped, shard a never sees the epoch in which it owns nothing.
    with stopped(fleet.servers["a"]) if is_stopped else contextlib.nullcontext():
        move_to("bc")
        eventually(lambda: client.cache(CONTRACT).invalidate([key]) == 1)
        move_to("ab")
    assert not hits(client, key)
    eventually(lambda: fleet.membership("a")["epoch"] == epoch_of(fleet))
    assert not hits(client, key)
    eventually(lambda: fleet.status("a")["blocks"] == 0)
    eventually(lambda: put(client, key))


def test_a_duplicate_an_empty_set_or_an_older_epoch_is_refused_and_no_shard_is_asked(fleet, sent):
    fleet.apply("abc")
    before = fleet.apply("ab").after
    sent.clear()
    for names, epoch, cause in [
        ("aab", None, "a is listed twice"),
        ("", None, "no shard"),
        ("abc", before.epoch - 1, f"not newer than the published epoch {before.epoch}"),
        ("abc", before.epoch, "not newer"),
        ("abc", before.epoch + 2, f"the next epoch is {before.epoch + 1}"),
    ]:
        with pytest.raises(gpucache.ConfigError, match=cause):
            fleet.apply(names, epoch=epoch)
    assert fleet.apply("abc", dry_run=True).moved_share == pytest.approx(1 / 3, abs=0.01)
    assert (fleet.plane.snapshot(), sent) == (before, [])


@pytest.mark.plain_shards
def test_a_client_of_one_shard_alone_gets_only_what_that_shard_owns(fleet, new_key):
    own, other = new_key(ab="a"), new_key(ab="b")
    with gpucache.connect(fleet.servers["a"].address, fleet.credentials, timeout=30) as client:
        assert put(client, own) and hits(client, own)
        assert not put(client, other)
        assert client.cache(CONTRACT).invalidate([other]) == 0
        assert client.stats.faults == {"not_owner": 2}


def test_a_restarted_shard_reads_its_epoch_before_it_serves(fleet):
    fleet.kill("c")
    epoch = fleet.apply("a").after.epoch
    fleet.start("c")
    assert fleet.membership("c")["epoch"] == epoch


def test_a_spoilt_or_edited_snapshot_file_changes_nothing_and_shows_in_status(fleet, new_key):
    key = new_key(ab="a")
    epoch = epoch_of(fleet)

    def trouble():
        return prompt_a_read(fleet, "a")["directory_trouble"] or ""

    # A shard that had yet to read this epoch would take the edit for it, and spoil later tests.
    eventually(lambda: prompt_a_read(fleet, "c")["epoch"] == epoch)
    with open(fleet.location, "r+") as file, Wire(fleet.servers["a"]) as wire:
        wire.put(CONTRACT, [key])
        good = file.read()
        for text, told in [(good.replace('"a"', '"z"'), "was edited"), ("?" + good, "not TOML")]:
            try:
                file.seek(0), file.write(text), file.flush()
                eventually(lambda told=told: told in trouble())
                assert wire.contains(CONTRACT, [key]) == [True]
            finally:
                file.seek(0), file.write(good), file.truncate()
