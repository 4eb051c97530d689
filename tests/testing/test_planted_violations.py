"""Each plant breaks one rule of the real code, and the simulation must name what is wrong.

Each plant keeps a seed that catches it. A change to the simulation, or to the messages that the
real code sends, gives that seed another run, and the test then tries a few more. If none of them
catches the plant, this searches further and prints the seeds to keep:

    pytest tests/testing/test_planted_violations.py -m release -s
"""

import contextlib
import functools
import re

import pytest

from gpucache.errors import Cause, Fault
from gpucache.membership import change
from gpucache.routing.connections import ConnectionPool
from gpucache.routing.erasure import Erasure
from gpucache.routing.fleet import Fleet
from gpucache.routing.ledger import Ledger
from gpucache.routing.mutation import Mutation
from gpucache.routing.routes import Routes
from gpucache.routing.shard_connection import ShardConnection
from gpucache.routing.transfers.leases import LeasePipeline
from gpucache.server.peers.announcer import Announcer, Mark
from gpucache.server.peers.fetches import Fetches
from gpucache.server.peers.listener import Listener
from gpucache.server.requests.dispatch import Dispatcher
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.replies import ReplyCache
from gpucache.store.blocks import Blocks
from gpucache.store.forms import Forms
from gpucache.store.keyspaces import Keyspaces
from gpucache.store.leases.lease import CopyState
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Credit
from gpucache.testing import HostSimulation
from gpucache.testing.simulation.workload import CONTRACTS
from gpucache.transport.checks import Checks

FEW_SEEDS, MANY_SEEDS = range(30), range(2000)
PLANTS = []


def plant(invariant, owner, name, finding, seed=0):
    """The function takes the place of `owner.name`, and is given the real one first."""

    def register(broken):
        PLANTS.append(
            pytest.param(owner, name, broken, finding, seed, id=f"{invariant}-{broken.__name__}")
        )

    return register


@plant(4, Keyspaces, "use", "never committed under that contract", seed=1)
def contracts_are_not_kept_apart(real, keyspaces, tenant, contract):
    return real(keyspaces, tenant, CONTRACTS[0])


@plant(4, MemoryStore, "commit", "never committed", seed=91)
def blocks_that_never_arrived_are_committed(real, store, holder, number, count, *rest):
    if lease := holder.leases.get(number):
        lease.progress[:], count = CopyState.MOVED, len(lease.progress)
    return real(store, holder, number, count, *rest)


@plant(4, Blocks, "stored_prefix", "bytes that are not its key's", seed=1)
def a_hit_is_served_out_of_order(real, blocks, names):
    return real(blocks, names)[::-1]


@plant(4, Checks, "note_crcs", "bytes that are not its key's", seed=70)
def a_checksum_is_not_checked(real, checks, first, crcs):
    if checks.is_fill:
        real(checks, first, crcs)


@plant(4, Forms, "note_filled", "bytes that are not its key's", seed=1)
def a_block_that_overflowed_is_stored(real, forms, fill, checksums, skipped=None):
    real(forms, fill, checksums)


@plant(5, MemoryStore, "expire", "under a copy")
def expiry_skips_the_quarantine(real, store, now):
    real(store, now)
    for lease in [each for each in store.leases() if each.expired]:
        store.release(lease.holder, lease.number)


@plant(5, MemoryStore, "disconnect", "under a copy", seed=1)
def a_closed_socket_counts_as_proof(real, store, holder):
    for number in list(holder.leases):
        store.release(holder, number)
    real(store, holder)


@plant(5, MemoryStore, "release", "under a copy", seed=2)
def a_release_does_not_wait_for_the_servers_copy(real, store, holder, number):
    if lease := holder.leases.get(number):
        lease.copies = 0
    real(store, holder, number)


@plant(6, Credit, "blocks_left", "more than its bound", seed=10)
def what_is_held_already_does_not_count(real, credit, limit, block_bytes):
    return real(Credit(), limit, block_bytes)


@plant(7, MemoryStore, "open", "granted after its release", seed=2)
def a_late_lease_is_granted(real, store, holder, number, *args, **terms):
    if number not in holder.leases:
        holder.newest_number = 0
    return real(store, holder, number, *args, **terms)


@plant(7, ShardConnection, "release", "never given back", seed=3)
def a_lost_release_is_not_sent_again(real, shard, taken_on, *numbers):
    if taken_on.alive:
        real(shard, taken_on, *numbers)


@plant(7, Dispatcher, "_check_generation", "from before a restart", seed=72)
def an_old_generation_is_accepted(real, dispatcher, generation):
    pass


@plant(8, change, "change_membership", "although its fence had failed", seed=4)
def a_failed_fence_is_overlooked(real, *args):
    steps, answer = real(*args), None
    with contextlib.suppress(StopIteration):
        while True:
            answer = yield (step := steps.send(answer))
            if isinstance(step, change.AskShards):
                answer = {}


@plant(8, Ownership, "check_epoch", "before a newer was published", seed=7)
def a_fence_alone_ends_the_epoch(real, ownership, epoch):
    if ownership.fenced:
        raise Fault(Cause.STALE_EPOCH, "fenced")
    real(ownership, epoch)


@plant(8, Fleet, "adopt", "never learnt the last epoch|never recovered", seed=6)
def a_client_never_refreshes(real, fleet, snapshot):
    if not fleet.epoch:
        real(fleet, snapshot)


@plant(9, Routes, "keepers", "a key that it does not own", seed=1)
def a_client_asks_other_shards(real, routes, keys):
    return (real(routes, keys) + 1) % len(routes.addresses)


@plant(9, Mark, "is_hopeless", "is not found", seed=57)
def a_commit_waits_for_no_keeper(real, mark, now):
    return True


@plant(9, Announcer, "_scan", "is not found", seed=9)
def a_keeper_is_never_told_again(real, announcer, outbox, now):
    outbox.cursor = None


@plant(9, Listener, "is_new", "applied twice|is not found")
def a_late_or_doubled_message_is_applied(real, listener, name, message):
    return real(listener, name, message) or True


@plant(9, Announcer, "forward", "came back after its invalidation", seed=57)
def an_invalidation_goes_to_the_owner_alone(real, announcer, tenant, contract, keys, *terms):
    return real(announcer, tenant, contract, b"", *terms)


@plant(9, Fetches, "void", "came back after its invalidation", seed=83)
def an_invalidation_spares_fetches_under_way(real, *args):
    pass


@plant(5, Fetches, "land", "bytes that are not its key's", seed=227)
def a_fetch_commits_what_never_arrived(real, fetches, landing, moved):
    real(fetches, landing, len(landing.lease.rows))


@plant(9, MemoryStore, "disown", "in a slot that was lost is a hit", seed=9)
def lost_slots_are_kept(real, store, *args, **options):
    pass


@plant(9, MemoryStore, "invalidate", "was invalidated is a hit")
def an_invalidation_spares_fills_under_way(real, store, *args):
    real(store, *args)
    for lease in store.leases():
        lease.voided.clear()


@plant(9, Fetches, "bar_label", "came back after its erasure", seed=412)
def an_erasure_spares_fetches_under_way(real, *args):
    pass


@plant(9, Erasure, "_tell_all", "came back after its erasure", seed=876)
def an_erasure_is_confirmed_whoever_failed(real, erasure, *args):
    real(erasure, *args)
    erasure.faults.clear()


@plant(4, MemoryStore, "attributes", "after its time to live|after its erasure", seed=23)
def a_copy_loses_its_attributes(real, store, pin):
    return None


@plant(15, MemoryStore, "is_being_written", "two writers took room", seed=4)
def every_writer_takes_room(real, *args):
    return False


@plant(10, LeasePipeline, "run", "a Get was sent again", seed=18)
def a_get_is_retried(real, transfer):
    count, call = real(transfer), transfer._call
    if count or call.is_fill or not transfer._faulted:
        return count
    again = LeasePipeline(transfer.part, call)
    count = real(again)
    again.close()
    return count


@plant(10, Mutation, "__init__", "sent again by default", seed=11)
def a_mutation_is_retried_by_default(real, mutation, *args):
    real(mutation, *args)
    mutation._number = mutation._number or -1


@plant(10, ReplyCache, "remember", "applied twice")
def a_shard_forgets_its_mutations(real, cache, holder, number, request, reply, now):
    return reply


@plant(10, Ledger, "_check_room", "ledger is over its bound", seed=8)
def the_ledger_has_no_bound(real, ledger, now):
    pass


@plant(10, ConnectionPool, "_make_room", "too many connections", seed=1)
def the_pool_has_no_bound(real, pool):
    pass


def verdict(seed):
    try:
        HostSimulation(seed).run()
    except AssertionError as error:
        return str(error)
    return "clean"


verdict_without_a_plant = functools.cache(verdict)


def first_to_catch(seeds, owner, name, broken, finding):
    real = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args, **options: broken(real, *args, **options))
        seed = next((each for each in seeds if re.search(finding, verdict(each))), None)
    assert seed is not None, "none of these seeds catches it; see the top of this file"
    assert verdict_without_a_plant(seed) == "clean"
    return seed


@pytest.mark.parametrize(("owner", "name", "broken", "finding", "seed"), PLANTS)
def test_the_simulation_catches(owner, name, broken, finding, seed):
    first_to_catch([seed, *FEW_SEEDS], owner, name, broken, finding)


@pytest.mark.release
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("owner", "name", "broken", "finding", "seed"), PLANTS)
def test_a_search_from_the_first_seed_catches(owner, name, broken, finding, seed):
    if (found := first_to_catch(MANY_SEEDS, owner, name, broken, finding)) != seed:
        print(f"\n{broken.__name__}: seed={found}")
