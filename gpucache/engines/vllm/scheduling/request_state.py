"""What the connector knows of each request, and its keys. The scheduler's thread uses it."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from gpucache.engines.vllm.identity.lora import Adapters
from gpucache.engines.vllm.messages import FIRST_ERA
from gpucache.engines.vllm.scheduling.costs import Hit
from gpucache.engines.vllm.scheduling.groups import Group


@dataclass(frozen=True, slots=True)
class Lookup:
    """One request's lookup, with an answer for each cache group."""

    keys: list[list[bytes]]  # by group
    answers: list[Future[bytes]]
    asked_at: float


@dataclass(slots=True)
class RequestState:
    """What holds since the request's arrival or its latest preemption."""

    request: Any
    preemptions: int
    adapter_stamp: bytes
    lookup: Lookup | None = None
    was_considered: bool = False  # whether vLLM has asked what it could load
    local_tokens: int = 0
    hit: Hit | None = None
    admitted: bool = False  # Once this is set, a failed load is recomputed and not retried.
    computed_tokens: int = 0  # the known tokens whose KV the steps planned so far compute
    next_block_tokens: int = 0  # Below this, a step completes no block.
    # Groups with a window have been saved up to the first of these, and the others to the second.
    window_saved_tokens: int = 0
    saved_tokens: int = 0
    # These are the keys derived so far in this era. Groups of one block size share them.
    keys_by_block_tokens: dict[int, list[bytes]] = field(default_factory=dict)

    @property
    def held_tokens(self) -> int:
        """How many tokens' KV is in the request's pages when vLLM admits it."""
        return int(self.request.num_computed_tokens or self.local_tokens)


class Requests:
    """The state of every unfinished request, with the groups and the era that its keys depend on.

    Only the scheduler's thread calls it. While the era is None, no request is cacheable.
    """

    def __init__(self, config: Any) -> None:
        media = config.model_config.multimodal_config
        # With both of its own caches off, vLLM numbers images instead of hashing them.
        self._hashes_media = config.cache_config.enable_prefix_caching or bool(
            media and media.mm_processor_cache_gb
        )
        self._adapters = Adapters()
        self.states: dict[str, RequestState] = {}
        self.groups: list[Group] = []
        self.unit_tokens = 1  # This many tokens fill whole blocks in every group.
        self.era: bytes | None = FIRST_ERA

    def set_groups(self, groups: list[Group]) -> None:
        self.groups, self.unit_tokens = groups, math.lcm(*(each.block_tokens for each in groups))

    def start_era(self, era: bytes | None) -> None:
        self.era = era
        for state in self.states.values():
            state.lookup, state.keys_by_block_tokens = None, {}
            state.computed_tokens = 0  # What it has computed so far belongs to the old era.

    def state_of(self, request: Any) -> RequestState:
        state = self.states.get(request.request_id)
        if state is None or state.preemptions != request.num_preemptions:
            stamp = self._adapters.stamp(request.lora_request)
            state = self.states[request.request_id] = RequestState(
                request, request.num_preemptions, stamp
            )
        return state

    def check_adapter(self, request: Any) -> None:
        """Notices if the adapter's files have changed since the request arrived."""
        self._adapters.stamp(request.lora_request)

    def is_cacheable(self, request: Any) -> bool:
        """Whether the request may use the cache, which needs hashes that fully identify its KV."""
        return (
            bool(self.groups)
            and self.era is not None
            and not request.resumable  # A streaming session rewrites its last token in place.
            and (self._hashes_media or not request.mm_features)
            and not self._adapters.was_replaced(request.lora_request)
        )

    def whole_block_tokens(self, request: Any, tokens: int) -> int:
        """How many of the first `tokens` are hashed and fill whole blocks in every group."""
        hashed = len(request.block_hashes) * self.groups[0].hash_tokens
        return int(min(tokens, hashed) // self.unit_tokens * self.unit_tokens)

    def keys(self, state: RequestState, tokens: int) -> list[list[bytes]]:
        assert self.era is not None
        prefix, hashes = self.era + state.adapter_stamp, state.request.block_hashes
        by_group = []
        for group in self.groups:
            keys = state.keys_by_block_tokens.setdefault(group.block_tokens, [])
            group.extend_keys(keys, prefix, hashes, tokens)
            by_group.append(keys[: tokens // group.block_tokens])
        return by_group
