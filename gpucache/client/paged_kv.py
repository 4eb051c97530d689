"""PagedKV: loads blocks into an engine's pages and saves them from there.

The engine's thread checks the arguments, marks its stream and queues a batch of transfers. The
client's threads do the rest.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from gpucache.client.batch import Batch, Ends
from gpucache.client.pages.cpu import CpuPages
from gpucache.client.pages.gpu import GpuPages
from gpucache.client.pages.layout import Layout
from gpucache.client.resources import Resources
from gpucache.client.transfer import Mark, Transfer, TransferState
from gpucache.client.transfer_queue import TransferQueue
from gpucache.contract import KEY_BYTES, EngineBlockContract, integers, listed, pack_keys
from gpucache.errors import Fault, InvalidArgument, Unavailable
from gpucache.memory.spans import Addresses
from gpucache.routing.transfers.plan import Coding
from gpucache.routing.transfers.terms import Terms

Requests = Iterable[tuple[Iterable[bytes], Any]]  # the keys and the page ids of each transfer

# A transfer pauses this long between its looks at the engine's stream. Each look takes the GIL, and
# nobody is waiting for a batch of saves.
_PAUSE_S, _BATCH_SAVE_PAUSE_S = 20e-6, 4e-3


class PagedKV:
    """An engine's registered pages, made by `BlockCache.register`. Any thread may call.

    Transfers run side by side, but one that shares a page with an earlier one waits for it, unless
    both are saves. A fault of a server or of the GPU shortens that transfer's result and is counted
    in `Client.stats`; it raises nothing, and later transfers are tried as usual. A forked child
    must register its pages again.
    """

    def __init__(
        self,
        client: object,
        resources: Resources,
        contract: EngineBlockContract,
        layout: Layout,
        coding: Coding,
    ) -> None:
        self.pages_per_block = layout.pages_per_block
        self._client = client  # A Client closes once nothing refers to it.
        shards = resources.shards()
        self._page_count = layout.page_count
        try:
            pages = (
                CpuPages(layout)
                if layout.gpu is None
                else GpuPages(layout, *resources.gpu(layout.gpu))
            )
        except Fault as fault:
            raise Unavailable(f"GPU {layout.gpu} cannot take these pages: {fault}") from None
        self._ends = Ends(shards, contract, pages, coding)
        self._queue = TransferQueue(shards, layout.page_count)
        self._tensors = layout.owners
        self._pid = os.getpid()
        resources.add_pages(self)

    def load(self, keys: Iterable[bytes], page_ids: Any, *, stream: Any = None) -> Transfer:
        """Bring the stored prefix of `keys` into the pages, after the work now queued on `stream`.

        Returns at once. `page_ids` has `pages_per_block` ids for each key.
        """
        return self._start([(keys, page_ids)], stream, is_load=True, is_alone=True)[0]

    def save(
        self,
        keys: Iterable[bytes],
        page_ids: Any,
        *,
        stream: Any = None,
        label: str | None = None,
        ttl_s: float | None = None,
        keep: bool = False,
    ) -> Transfer:
        """Store the pages of the keys that are not stored yet, after the work now on `stream`.

        Returns at once. Do not write to the pages until the transfer is done or cancelled. `label`,
        `ttl_s` and `keep` are those of `BlockCache.put`.
        """
        terms = [Terms.of(label, ttl_s, keep)]
        return self._start([(keys, page_ids)], stream, is_load=False, is_alone=True, terms=terms)[0]

    def load_batch(self, loads: Requests, *, stream: Any = None) -> list[Transfer]:
        """Do `load` for each pair of keys and page ids, at about the cost of one.

        Each transfer is done as soon as its own blocks are in, and its layers arrive together.
        """
        return self._start(_pairs("loads", loads), stream, is_load=True, is_alone=False)

    def save_batch(
        self,
        saves: Requests,
        *,
        stream: Any = None,
        may_shed: bool = True,
        label: str | list[str | None] | None = None,
        ttl_s: float | None = None,
        keep: bool = False,
    ) -> list[Transfer]:
        """Do `save` for each pair of keys and page ids, at about the cost of one.

        Without `may_shed`, they run for their whole timeout however many saves wait behind them.
        `label` is that of all the saves, or a list with each one's own.
        """
        pairs = _pairs("saves", saves)
        if not isinstance(label, list):
            terms = [Terms.of(label, ttl_s, keep)] * len(pairs)
        elif len(label) == len(pairs):
            terms = [Terms.of(each, ttl_s, keep) for each in label]
        else:
            raise InvalidArgument(f"label has {len(label)} items for {len(pairs)} saves")
        return self._start(
            pairs, stream, is_load=False, is_alone=False, may_shed=may_shed, terms=terms
        )

    def close(self) -> None:
        """Wait for the transfers, and release the tensors."""
        if self._pid == os.getpid():
            self._queue.close()
            self._ends.pages.close()
            self._tensors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self,
        requests: Requests,
        stream: Any,
        *,
        is_load: bool,
        is_alone: bool,
        may_shed: bool = True,
        terms: Sequence[Terms | None] = (),
    ) -> list[Transfer]:
        if self._pid != os.getpid():
            raise InvalidArgument("these pages were registered before a fork; register them again")
        ends, deadline, states = self._ends, self._ends.shards.deadline(), []
        mark = Mark(ends.pages, _PAUSE_S if is_load or is_alone else _BATCH_SAVE_PAUSE_S)
        for keys, page_ids in requests:
            packed = pack_keys(keys)
            ids = self._by_block(page_ids, len(packed) // KEY_BYTES)
            states.append(TransferState(ends.pages, ends.contract.layers, packed, ids, mark))
        for state, own in zip(states, terms, strict=False):
            state.terms = own
        if not states:
            return []
        all_ids = np.concatenate([state.page_ids for state in states], axis=None)
        self._check(all_ids, distinct=is_load)
        kind = {"is_load": is_load, "is_alone": is_alone, "is_urgent": is_alone}
        self._queue.add(
            Batch(self, ends, states, deadline, may_shed=may_shed, **kind), all_ids, stream
        )
        return [Transfer(state) for state in states]

    def _by_block(self, page_ids: Any, blocks: int) -> Addresses:
        ids = integers("page_ids", page_ids)
        if len(ids) != blocks * self.pages_per_block:
            raise InvalidArgument(
                f"{blocks} keys of {self.pages_per_block} page(s) each need "
                f"{blocks * self.pages_per_block} page ids, not {len(ids)}"
            )
        return ids.reshape(blocks, self.pages_per_block)

    def _check(self, ids: Addresses, *, distinct: bool) -> None:
        # Seen as unsigned, a negative id is too large, so one comparison checks both bounds.
        if len(wrong := ids[ids.view(np.uint64) >= self._page_count]):
            raise InvalidArgument(
                f"page ids must be from 0 to {self._page_count - 1}, not {wrong[0]}"
            )
        if distinct and not np.diff(np.sort(ids)).all():
            raise InvalidArgument(f"page {np.bincount(ids).argmax()} is named twice in one load")


def _pairs(name: str, requests: Requests) -> list[Any]:
    pairs = listed(name, requests)
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in pairs):
        raise InvalidArgument(f"each of {name} must be a pair of keys and page ids")
    return pairs
