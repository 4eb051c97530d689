"""MemoryStore against a model, under any order of events.

The model does not say which blocks are evicted, only that each loss is counted as an eviction.
GPUCACHE_TEST_EXAMPLES=2000 makes a long run with fresh random choices.
"""

import os

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.store.machine.server_events import ServerEvents
from tests.store.machine.world import CONTRACTS, TENANTS

LONG_RUN = int(os.environ.get("GPUCACHE_TEST_EXAMPLES", "0"))


class StoreMachine(ServerEvents, RuleBasedStateMachine):
    """Hypothesis seeds bursts of events: deep states need more steps than it would draw."""

    @initialize(gpu=st.booleans(), contracts=st.sets(st.sampled_from(CONTRACTS), min_size=1))
    def start(self, gpu, contracts):
        self.begin(gpu, contracts)

    @rule(seed=st.integers(0, 1 << 32), count=st.integers(1, 25))
    def events(self, seed, count):
        self.random = np.random.default_rng([seed, next(self.fresh)])
        weights = {
            self.reserve: 6, self.pin: 5, self.resume: 4, self.finish_fill: 6, self.commit: 1,
            self.begin_copy: 2, self.end_copy: 2, self.release: 4, self.release_any_number: 1,
            self.cancel_storm: 0.3, self.invalidate: 1, self.pass_time: 1.5, self.drain: 0.3,
            self.tend_segments: 8, self.attach_and_map: 2, self.unmap: 2, self.disconnect: 0.4,
            self.die: 0.4, self.cut_off: 0.3, self.move_blocks: 6,
            self.flush: 0.4, self.clean_up: 1, self.change_quotas: 0.7,
        }  # fmt: skip
        odds = np.array(list(weights.values()))
        for event in self.random.choice(list(weights), count, p=odds / odds.sum()):
            event()
            self.check()

    def teardown(self):
        """Once everybody has gone, nothing is left held."""
        if not hasattr(self, "random"):
            return
        for hold in self.holds:
            self.end_copy(hold)
        for client in list(self.clients):
            self.die(client)
        if self.move:
            self.move_blocks()
        while self.store.cleanup.step():
            pass
        assert not list(self.flushed_places())
        for tier in self.tiers:
            assert all(tier.taken_bytes(each) <= tier.most_bytes(each) for each in TENANTS)
            for segment in tier.disposable():
                tier.destroyed(segment)
        for each in self.store.accounts().values():
            assert each.filling_bytes == each.quarantined_bytes == 0
        assert {*self.store.holders} == {client.holder for client in self.clients}


TestTheStoreAgreesWithItsModel = StoreMachine.TestCase
TestTheStoreAgreesWithItsModel.settings = settings(
    max_examples=LONG_RUN or 60,
    stateful_step_count=40,
    derandomize=not LONG_RUN,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
