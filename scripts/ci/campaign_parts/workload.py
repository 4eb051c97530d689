"""One client's calls, and the check of every byte that they return. The main thread runs it."""

import hashlib
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpucache

Bytes = NDArray[np.uint8]
_LAYERS = 4
_POISON = 0xA5
# The mean age, in chains, of a chain that is asked for. Memory holds fewer, so S3 is read too.
_RECENT_CHAINS = 6
_TTL_S, _ENDED_CHAINS = 10.0, 4
_NOISE = np.random.default_rng(0).integers(0, 1 << 64, 1 << 18, np.uint64)


@dataclass(frozen=True, slots=True)
class Shape:
    """The size of a workload's blocks and chains, and how often a new chain appears."""

    block_bytes: int
    chain_blocks: int
    new_chain_every_s: float


SHAPES = (Shape(4104, 48, 8), Shape(64 << 10, 12, 12), Shape(1 << 20, 4, 20))


class WrongResult(Exception):
    """The cache returned something that it must not, or wrote to memory that it was not given."""


def block_of(tenant: str, key: bytes, size_bytes: int) -> Bytes:
    """Returns the bytes that belong under a key. They differ by tenant, since keys do not."""
    word = int.from_bytes(hashlib.sha256(tenant.encode() + key).digest()[:8])
    start = word % (len(_NOISE) // 2)
    words: NDArray[np.uint64] = _NOISE[start : start + size_bytes // 8] ^ np.uint64(word)
    if word % 8:  # As bfloat16, these have close exponents, so the block can be packed.
        words = words & np.uint64(0x83FF_83FF_83FF_83FF) | np.uint64(0x3C00_3C00_3C00_3C00)
    return words.view(np.uint8)


class Workload:
    """Makes random calls under one contract, on the client's main thread, and checks each result.

    Between calls, its buffers and pages are filled with a poison byte. A write after a call has
    returned therefore shows at the next call, and a late read stores a block that fails a later
    check. A failed check raises `WrongResult`, and the workload stays usable.
    """

    def __init__(
        self,
        client: gpucache.Client,
        tenant: str,
        shape: Shape,
        rng: random.Random,
        timed: Callable[[str], AbstractContextManager[object]],
        count: Callable[[str, int], None],
    ) -> None:
        self._client, self._tenant, self._shape, self._rng = client, tenant, shape, rng
        self._timed, self._count = timed, count
        self._contract = gpucache.EngineBlockContract(
            model="campaign", revision="1", dtype="uint8", layers=_LAYERS, kv_heads=1, head_dim=1,
            block_tokens=1, layer_bytes=[shape.block_bytes // _LAYERS] * _LAYERS,
        )  # fmt: skip
        self._cache = client.cache(self._contract, packed=rng.random() < 0.5)
        self._buffers = np.full((shape.chain_blocks, shape.block_bytes), _POISON, np.uint8)
        half_bytes = shape.block_bytes // _LAYERS // 2
        self._kv = np.full((_LAYERS, 2, shape.chain_blocks + 1, half_bytes), _POISON, np.uint8)
        self._pages = self._cache.register(list(self._kv), page_axis=1)
        self._living: tuple[list[bytes], str, float] | None = None  # keys, label and expiry
        self._ended: deque[list[bytes]] = deque(maxlen=_ENDED_CHAINS)

    def step(self) -> None:
        """Usually reads a chain's prefix and stores the rest, as an engine does."""
        rng, keys = self._rng, self._recent_chain()
        # Invalidations are rare, since each leaves tombstones that every shard reads at its start.
        if rng.random() < 0.005:
            self.invalidate()
        elif rng.random() < 0.06:
            self.end_a_life()
        elif rng.random() < 0.2:
            self.look_up(keys)
        elif rng.choice((self.get, self.get_into, self.load, self.load_batch))(keys) < len(keys):
            rng.choice((self.put, self.save, self.save_batch))(keys)

    def reaches_every_shard(self) -> bool:
        """Puts and gets random keys, which are routed one by one and so spread over the shards."""
        keys = [self._rng.randbytes(32) for _ in range(self._shape.chain_blocks // 2)]
        return self.put(keys) == len(keys) and self.get(keys) == len(keys)

    def get(self, keys: list[bytes]) -> int:
        with self._timed("get"):
            blocks = self._cache.get(keys)
        return self._check("get", keys, [np.frombuffer(each, np.uint8) for each in blocks])

    def get_into(self, keys: list[bytes]) -> int:
        _check_poison(self._buffers)
        buffers = list(self._buffers[: len(keys)])
        with self._timed("get_into"):
            filled = self._cache.get_into(keys, buffers)
        try:
            return self._check("get_into", keys, buffers[:filled])
        finally:
            self._buffers[: len(keys)] = _POISON

    def put(self, keys: list[bytes], **terms: Any) -> int:
        _check_poison(self._buffers)
        self._buffers[: len(keys)] = [self._block(key) for key in keys]
        with self._timed("put"):
            stored = self._cache.put(keys, list(self._buffers[: len(keys)]), **terms)
        self._buffers[: len(keys)] = _POISON
        return stored

    def load(self, keys: list[bytes]) -> int:
        ids = self._clean_pages(len(keys))
        with self._timed("load"):
            transfer = self._pages.load(keys, ids)
            if self._rng.random() < 0.05:
                time.sleep(self._rng.random() / 200)
                transfer.cancel()
            transfer.wait_layer(0)
            loaded = transfer.result()
        try:
            return self._check("load", keys, [self._kv[:, :, id_].ravel() for id_ in ids[:loaded]])
        finally:
            self._kv[:, :, ids] = _POISON

    def load_batch(self, keys: list[bytes]) -> int:
        """Loads pieces of the chain as one batch, and returns how many blocks they got in all."""
        ids = self._clean_pages(len(keys))
        pieces = self._pieces(keys, ids)
        with self._timed("load"):
            transfers = self._pages.load_batch(pieces)
            if self._rng.random() < 0.2:
                time.sleep(self._rng.random() / 200)
                self._rng.choice(transfers).cancel()
            counts = [transfer.result() for transfer in transfers]
        try:
            return sum(
                self._check("load", own, [self._kv[:, :, id_].ravel() for id_ in pages[:count]])
                for (own, pages), count in zip(pieces, counts, strict=True)
            )
        finally:
            self._kv[:, :, ids] = _POISON

    def save(self, keys: list[bytes]) -> int:
        ids = self._filled_pages(keys)
        with self._timed("save"):
            stored = self._pages.save(keys, ids).result()
        self._kv[:, :, ids] = _POISON
        return stored

    def save_batch(self, keys: list[bytes]) -> int:
        """Saves pieces of the chain as one batch. It may cancel one, and overwrite its pages."""
        ids = self._filled_pages(keys)
        pieces = self._pieces(keys, ids)
        with self._timed("save"):
            transfers = self._pages.save_batch(pieces)
            if self._rng.random() < 0.2:
                time.sleep(self._rng.random() / 200)
                transfers[index := self._rng.randrange(len(pieces))].cancel()
                self._kv[:, :, pieces[index][1]] = _POISON
            stored = sum(transfer.result() for transfer in transfers)
        self._kv[:, :, ids] = _POISON
        return stored

    def look_up(self, keys: list[bytes]) -> None:
        asked = [*keys, self._rng.randbytes(32)]
        with self._timed("lookup"):
            if self._rng.random() < 0.5:
                found = self._cache.lookup(asked)
            else:
                found = self._client.lookup_async([self._contract], asked).result()
        if found > len(keys):
            raise WrongResult("lookup found a key that nobody has put")

    def invalidate(self) -> None:
        """Puts and invalidates a chain that no other client uses, and checks that it is gone.

        The check is skipped if the epoch changes, since an invalidation may then take time to hold.
        """
        keys = self._contract.keys(range(3), salt=self._rng.randbytes(16))
        epoch = self._client.stats.epoch
        self.put(keys)
        with self._timed("invalidate"):
            confirmed = self._cache.invalidate(keys)
        if self.get(keys) and confirmed == len(keys) and self._client.stats.epoch == epoch:
            raise WrongResult("get brought a block whose invalidation was confirmed")

    def end_a_life(self) -> None:
        """Sees its last labelled chain expire or erases it, and puts the next.

        Chains that have ended are asked for again later, after restarts and changes of the fleet.
        """
        if self._living:
            keys, label, expires_at = self._living
            if time.monotonic() > expires_at:
                self._ended.append(keys)
                self._count("expired_chains", 1)
            else:
                self.get(keys)
                with self._timed("erase"):
                    if self._client.erase(label):
                        self._ended.append(keys)
                        self._count("erased_chains", 1)
        if any(map(self.get, self._ended)):
            raise WrongResult("get brought a block after its expiry or its confirmed erasure")
        label, is_mortal = self._rng.randbytes(16).hex(), self._rng.random() < 0.6
        keys = self._contract.keys(range(2), salt=label)
        terms = {"label": label, "ttl_s": _TTL_S, "keep": True} if is_mortal else {"label": label}
        is_stored = self.put(keys, **terms) == len(keys)
        expires_at = time.monotonic() + _TTL_S if is_mortal else math.inf
        self._living = (keys, label, expires_at) if is_stored else None

    def _recent_chain(self) -> list[bytes]:
        """The number of the newest chain comes from the clock, so that all clients agree on it."""
        newest = int(time.monotonic() / self._shape.new_chain_every_s)
        chain = newest - int(self._rng.expovariate(1 / _RECENT_CHAINS))
        blocks = self._rng.randint(1, self._shape.chain_blocks)
        return self._contract.keys(range(blocks), salt=str(chain))

    def _block(self, key: bytes) -> Bytes:
        return block_of(self._tenant, key, self._shape.block_bytes)

    def _pieces(self, keys: list[bytes], ids: list[int]) -> list[tuple[list[bytes], list[int]]]:
        cuts = sorted({0, len(keys), *self._rng.choices(range(len(keys)), k=3)})
        return [(keys[start:stop], ids[start:stop]) for start, stop in itertools.pairwise(cuts)]

    def _filled_pages(self, keys: list[bytes]) -> list[int]:
        ids = self._clean_pages(len(keys))
        for key, id_ in zip(keys, ids, strict=True):
            self._kv[:, :, id_] = self._block(key).reshape(_LAYERS, 2, -1)
        return ids

    def _clean_pages(self, count: int) -> list[int]:
        _check_poison(self._kv)
        return self._rng.sample(range(self._kv.shape[2]), count)

    def _check(self, call: str, keys: list[bytes], blocks: list[Bytes]) -> int:
        for key, block in zip(keys[: len(blocks)], blocks, strict=True):
            if not np.array_equal(block, self._block(key)):
                raise WrongResult(f"{call} brought wrong bytes for the key {key.hex()}")
        self._count("asked_blocks", len(keys))
        self._count(f"{call}_hit_blocks", len(blocks))
        self._count("checked_bytes", len(blocks) * self._shape.block_bytes)
        return len(blocks)


def _check_poison(memory: Bytes) -> None:
    if memory.min() != _POISON or memory.max() != _POISON:
        memory.fill(_POISON)
        raise WrongResult("memory was written that no call under way had been given")
