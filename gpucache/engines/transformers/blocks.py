"""Finds, loads and saves the parts of a model's cache as blocks. The caller's thread runs it.

Each part has a contract of its own, and all use the keys of the prompt's chain.

| Part | Stored under a block's key |
|---|---|
| full | That block's KV in the layers that keep every token. Every block is stored. |
| window | Its KV in the layers with one size of window, if a checkpoint's window covers it. |
| state | All recurrent states after its last token, if that is a checkpoint. |
| seen | Nothing of use. A model with no full part stores these to tell where prompts fork. |
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpucache import ROUTE_BYTES, BlockCache, Client, EngineBlockContract, PagedKV
from gpucache.engines.transformers.identity import digest_of
from gpucache.engines.transformers.layout import Layout, Place, Series, State

_SEEN = bytes(64)

Tensors = dict[Place, torch.Tensor]


@dataclass(frozen=True, slots=True)
class Contracts:
    """The contracts of a cache's parts. `chain` is the full part's, or else the seen part's."""

    chain: EngineBlockContract
    windows: Mapping[int, EngineBlockContract]
    states: EngineBlockContract | None


@dataclass(frozen=True, slots=True)
class Found:
    """What is stored of a prompt, in blocks."""

    shared: int  # An earlier prompt began with this many.
    resumable: int  # Every part of the cache can be restored up to here.
    cut_windows: frozenset[int] = frozenset()  # These windows' first blocks have their cut keys.


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A copy of the windows and states that a cache held after a number of blocks."""

    blocks: int
    windows: Tensors  # Each is filled up with zeros in front, to whole blocks.
    states: torch.Tensor | None  # These are the states' bytes, end to end.


class StoredCache:
    """One model's cache as blocks in gpucache, for the caller's thread.

    It holds only contracts, of which `contract` is the first that has KV or states. A load restores
    every part up to one block or leaves the model's cache empty, also when it raises. A save that
    falls short leaves at worst blocks that cannot hit.
    """

    def __init__(self, client: Client, layout: Layout, contracts: Contracts) -> None:
        self._layout = layout
        self._block_tokens = contracts.chain.block_tokens
        self._chain = client.cache(contracts.chain)
        self._windows = {kept: client.cache(each) for kept, each in contracts.windows.items()}
        self._states = None if contracts.states is None else client.cache(contracts.states)
        parts = [self._chain if layout.full else None, *self._windows.values(), self._states]
        self.contract = next(each.contract for each in parts if each)

    def find(self, keys: list[bytes]) -> Found:
        shared = self._chain.lookup(keys) if keys else 0
        keys = keys[:shared] if self._layout.full else keys
        if not (keys and self._layout.needs_checkpoints):
            return Found(shared, shared)
        usable = np.array(self._states.contains(keys) if self._states else [True] * len(keys))
        uncut = {}
        for kept, cache in self._windows.items():
            present = np.array(cache.contains(keys + [_cut(key) for key in keys]))
            uncut[kept], cut = np.split(present, 2)
            usable &= self._have_window(kept, uncut[kept], cut)
        if not usable.any():
            return Found(shared, 0)
        blocks = int(np.flatnonzero(usable)[-1]) + 1
        cut_windows = (kept for kept in uncut if not uncut[kept][self._first_block(kept, blocks)])
        return Found(shared, blocks, frozenset(cut_windows))

    def load(self, keys: list[bytes], found: Found, kv: Any) -> int:
        """Restores into an empty cache, and returns the number of blocks."""
        layout, blocks = self._layout, found.resumable
        tensors: Tensors = {}
        if blocks and layout.full:
            tensors = self._empty(layout.full, blocks)
            loaded = self._load(self._chain, layout.full, tensors, keys[:blocks])
            blocks = 0 if layout.needs_checkpoints and loaded < blocks else loaded
        if not blocks:
            return 0
        tokens = blocks * self._block_tokens
        for each in layout.full:
            tensors[each.place] = tensors[each.place][..., : tokens // each.tokens_per_row, :]
        for kept, series in layout.windows.items():
            window = self._window_keys(kept, keys[:blocks], cut=kept in found.cut_windows)
            padded = self._empty(series, len(window))
            if self._load(self._windows[kept], series, padded, window) < len(window):
                return 0
            tensors |= {place: each[..., -kept:, :] for place, each in padded.items()}
        if self._states:
            if not (states := self._load_states(self._states, keys[blocks - 1])):
                return 0
            tensors |= states
        layout.fill(kv, tokens, tensors)
        return blocks

    def checkpoint(self, kv: Any, blocks: int) -> Checkpoint | None:
        """Copies from a cache that holds just `blocks` blocks. None means that it does not."""
        layout, tokens = self._layout, blocks * self._block_tokens
        if layout.tokens_in(kv) not in (tokens, None):
            return None
        windows = {}
        for kept, series in layout.windows.items():
            held = min(kept, tokens)
            for each in series:
                tensor = each.place.read(kv)
                if (tensor.shape, tensor.dtype) != (each.shape(held), each.dtype):
                    return None
                padding = (0, 0, -held % self._block_tokens, 0)
                windows[each.place] = torch.nn.functional.pad(tensor, padding)
        states = [each.place.read(kv) for each in layout.states]
        if [(e.shape, e.dtype) for e in states] != [(e.shape, e.dtype) for e in layout.states]:
            return None
        as_bytes = [each.contiguous().view(-1).view(torch.uint8) for each in states]
        return Checkpoint(blocks, windows, torch.cat(as_bytes) if states else None)

    def save(self, keys: list[bytes], kv: Any, checkpoints: Sequence[Checkpoint]) -> None:
        # The server evicts the oldest blocks first. A checkpoint is of no use without the chain
        # before it, so the latest checkpoint is saved first and the chain last.
        for checkpoint in sorted(checkpoints, key=lambda each: -each.blocks):
            head = keys[: checkpoint.blocks]
            if self._states and checkpoint.states is not None:
                with self._states.register([checkpoint.states[None]], page_axis=0) as pages:
                    pages.save(head[-1:], [0]).result()
            for kept, series in self._layout.windows.items():
                cut = min(kept, len(head) * self._block_tokens) % self._block_tokens > 0
                window = self._window_keys(kept, head, cut=cut)
                self._save(self._windows[kept], series, checkpoint.windows, window)
        if keys and (full := self._layout.full):
            self._save(self._chain, full, {each.place: each.place.read(kv) for each in full}, keys)
        elif keys:
            self._chain.put(keys, [_SEEN] * len(keys))

    def _first_block(self, kept: int, blocks: int) -> int:
        return max(0, blocks - math.ceil(kept / self._block_tokens))

    def _window_keys(self, kept: int, keys: list[bytes], *, cut: bool) -> list[bytes]:
        first, *rest = keys[self._first_block(kept, len(keys)) :]
        return [_cut(first) if cut else first, *rest]

    def _have_window(
        self, kept: int, uncut: NDArray[np.bool_], cut: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """For each block, whether the window that ends with it is stored."""
        ends = np.arange(1, len(uncut) + 1)
        firsts = np.maximum(0, ends - math.ceil(kept / self._block_tokens))
        absent_before = np.concatenate([[0], np.cumsum(~uncut)])
        has_first = uncut[firsts] | (cut[firsts] & (ends * self._block_tokens > kept))
        has_rest: NDArray[np.bool_] = absent_before[ends] == absent_before[firsts + 1]
        return has_first & has_rest

    def _empty(self, series: Sequence[Series], blocks: int) -> Tensors:
        tokens, device = blocks * self._block_tokens, self._layout.device
        return {e.place: torch.empty(e.shape(tokens), dtype=e.dtype, device=device) for e in series}

    def _load_states(self, cache: BlockCache, key: bytes) -> Tensors:
        states = self._layout.states
        sizes = [each.size_bytes for each in states]
        data = torch.empty((1, sum(sizes)), dtype=torch.uint8, device=self._layout.device)
        with cache.register([data], page_axis=0) as pages:
            if not pages.load([key], [0]).result():
                return {}
        # The copy aligns each state for its dtype.
        pieces = zip(states, torch.split(data[0], sizes), strict=True)
        return {e.place: piece.clone().view(e.dtype).view(e.shape) for e, piece in pieces}

    def _load(
        self, cache: BlockCache, series: Sequence[Series], tensors: Tensors, keys: list[bytes]
    ) -> int:
        with self._as_pages(cache, series, tensors, len(keys)) as pages:
            return pages.load(keys, range(len(keys))).result()

    def _save(
        self, cache: BlockCache, series: Sequence[Series], tensors: Tensors, keys: list[bytes]
    ) -> None:
        with self._as_pages(cache, series, tensors, len(keys)) as pages:
            pages.save(keys, range(len(keys))).result()

    def _as_pages(
        self, cache: BlockCache, series: Sequence[Series], tensors: Tensors, blocks: int
    ) -> PagedKV:
        """Registers each [1, heads, rows, width] as a view [heads, blocks, rows, width]."""

        def view(each: Series) -> torch.Tensor:
            rows = self._block_tokens // each.tokens_per_row
            shape = (math.prod(each.outer), blocks, rows, each.width)
            return tensors[each.place][..., : blocks * rows, :].view(shape)

        return cache.register([[*map(view, layer)] for layer in _by_layer(series)], page_axis=1)


def contracts_of(layout: Layout, block_tokens: int, **identity: Any) -> Contracts:
    """Gives each part's contract the same fields of identity, so that their keys are equal."""
    # Making a contract checks `block_tokens` before any sum uses it.
    shared = EngineBlockContract(block_tokens=block_tokens, **identity, **_flat(1))

    def part(
        name: str, sizes: Mapping[str, Any], members: Sequence[Series | State]
    ) -> EngineBlockContract:
        extra = {**shared.extra, "part": name, "tensors": _order_of(members)}
        return dataclasses.replace(shared, **sizes, extra=extra)

    full, states = layout.full, layout.states
    seen = part("seen", _flat(len(_SEEN)), ())
    return Contracts(
        part("full", _sizes(full, block_tokens), full) if full else seen,
        {
            kept: part(f"window of {kept}", _sizes(series, block_tokens), series)
            for kept, series in layout.windows.items()
        },
        part("state", _flat(sum(e.size_bytes for e in states)), states) if states else None,
    )


def _order_of(members: Sequence[Series | State]) -> str:
    """Another version of transformers may lay the same number of bytes out in another way."""
    return digest_of([dataclasses.astuple(each) for each in members])


def _sizes(series: Sequence[Series], block_tokens: int) -> dict[str, Any]:
    layers, first = _by_layer(series), series[0]
    usual = [(first.shape(block_tokens), first.dtype)] * 2
    is_usual = all([(e.shape(block_tokens), e.dtype) for e in layer] == usual for layer in layers)
    sizes = [sum(each.size_bytes(block_tokens) for each in layer) for layer in layers]
    return {
        "layers": len(layers),
        "kv_heads": math.prod(first.outer),
        "head_dim": first.width,
        "layer_bytes": None if is_usual and first.tokens_per_row == 1 else sizes,
    }


def _flat(size_bytes: int) -> dict[str, Any]:
    return {"layers": 1, "kv_heads": 1, "head_dim": 1, "layer_bytes": [size_bytes]}


def _by_layer(series: Sequence[Series]) -> list[list[Series]]:
    with_bytes = (each for each in series if each.width)
    return [list(layer) for _, layer in itertools.groupby(with_bytes, lambda e: e.place.layer)]


def _cut(key: bytes) -> bytes:
    """The key for a block in which a window begins, and which so lacks its first tokens."""
    return key[:ROUTE_BYTES] + key[ROUTE_BYTES:][::-1]
