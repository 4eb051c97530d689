"""The keys that the simulated engines use: a few chains, so that their calls collide."""

import random

from gpucache.contract import EngineBlockContract
from gpucache.routing.transfers.terms import Terms
from gpucache.testing.simulation.world import BLOCK_BYTES

# These are two ranks of one engine. Their keys are equal, and their blocks must be kept apart.
CONTRACTS = [
    EngineBlockContract(
        model="simulated",
        revision="1",
        dtype="uint8",
        layers=1,
        kv_heads=1,
        head_dim=BLOCK_BYTES // 2,
        block_tokens=1,
        tp_rank=rank,
        tp_size=2,
    )
    for rank in range(2)
]
LABELS = ("one user", "another")


class Workload:
    """Chooses the contract and keys of each call. All the engines of a run share one."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        # Two chains share their head. A third has random keys, so that its owners alternate.
        head = [rng.randrange(1 << 30) for _ in range(2)]
        tokens = [head + [tail] * rng.choice((4, 6, 15)) for tail in range(2)]
        self._chains = [CONTRACTS[0].keys(each) for each in tokens]
        self._chains.append([rng.randbytes(32) for _ in range(6)])
        self._recent_puts: list[tuple[EngineBlockContract, list[bytes]]] = []

    def to_put(self) -> tuple[EngineBlockContract, list[bytes]]:
        if self._rng.random() < 0.3:  # Only its writer has a new chain, so others must fetch it.
            self._chains[3:] = [CONTRACTS[0].keys([self._rng.randrange(1 << 30) for _ in range(6)])]
            self._recent_puts = [*self._recent_puts[-2:], (CONTRACTS[0], self._chains[3])]
            return self._recent_puts[-1]
        self._recent_puts = [*self._recent_puts[-2:], self._any()]
        return self._recent_puts[-1]

    def terms(self) -> Terms | None:
        """Most puts have none, so that shards of the first release still get blocks."""
        rng = self._rng
        if rng.random() < 0.6:
            return None
        label, ttl_s = rng.choice((None, *LABELS)), rng.choice((None, None, 0.05, 0.5))
        return Terms.of(label, ttl_s, rng.random() < 0.2)

    def to_find(self) -> tuple[EngineBlockContract, list[bytes]]:
        """Usually the keys of a recent put, and sometimes under the other contract."""
        if not self._recent_puts or self._rng.random() < 0.15:
            return self._any()
        contract, keys = self._rng.choice(self._recent_puts)
        return self._rng.choice(CONTRACTS) if self._rng.random() < 0.2 else contract, keys

    def _any(self) -> tuple[EngineBlockContract, list[bytes]]:
        rng = self._rng
        chain, contract = rng.choice(self._chains), rng.choices(CONTRACTS, (4, 1))[0]
        return contract, chain[rng.choice((0, 0, 0, 2)) : rng.randint(3, len(chain))]
