"""MemoryStore against a model, under seeded random orders of events.

The model does not say which blocks are evicted, only that each loss is counted as an eviction.
"""

import numpy as np
import pytest

from tests.store.machine.server_events import ServerEvents
from tests.store.machine.world import CONTRACTS, TENANTS

EVENTS_PER_RUN = 500


class StoreMachine(ServerEvents):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        count = 1 + seed // 2 % len(CONTRACTS)
        chosen = self.random.permutation(len(CONTRACTS))[:count]
        self.begin(gpu=bool(seed % 2), contracts=[CONTRACTS[each] for each in chosen])

    def run(self):
        weights = {
            self.reserve: 6, self.pin: 5, self.resume: 4, self.finish_fill: 6, self.commit: 1,
            self.begin_copy: 2, self.end_copy: 2, self.release: 4, self.release_any_number: 1,
            self.cancel_storm: 0.3, self.invalidate: 1, self.pass_time: 1.5, self.drain: 0.3,
            self.tend_segments: 8, self.attach_and_map: 2, self.unmap: 2, self.disconnect: 0.4,
            self.die: 0.4, self.cut_off: 0.3, self.move_blocks: 6,
            self.flush: 0.4, self.clean_up: 1, self.change_quotas: 0.7,
        }  # fmt: skip
        odds = np.array(list(weights.values()))
        for event in self.random.choice(list(weights), EVENTS_PER_RUN, p=odds / odds.sum()):
            event()
            self.check()
        self.check_that_nothing_is_held_once_every_client_has_gone()

    def check_that_nothing_is_held_once_every_client_has_gone(self):
        for hold in self.holds:
            self.end_copy(hold)
        for client in list(self.clients):
            self.die(client)
        self.store.moves._requests.clear()
        while self.store.moves.unfinished():
            self.move_blocks()
        while self.store.clean_up():
            pass
        assert not list(self.flushed_places())
        for tier in self.tiers:
            assert all(tier.taken_bytes(each) <= tier.most_bytes(each) for each in TENANTS)
            for segment in tier.disposable():
                tier.destroyed(segment)
        for each in self.store.accounts().values():
            assert each.filling_bytes == each.quarantined_bytes == 0
        assert {*self.store.holders} == {client.holder for client in self.clients}


@pytest.mark.parametrize("seed", [*range(12), 18])  # Seed 18 commits a fill that was voided.
def test_the_store_agrees_with_its_model(seed):
    StoreMachine(seed).run()


@pytest.mark.release
@pytest.mark.parametrize("first", range(12, 312, 50))
def test_the_store_agrees_with_its_model_over_many_seeds(first):
    for seed in range(first, first + 50):
        print("seed", seed)
        StoreMachine(seed).run()
