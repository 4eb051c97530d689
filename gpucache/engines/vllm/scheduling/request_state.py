"""What the connector knows of each request, and its keys. The scheduler's thread uses it."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from gpucache.engines.vllm.identity.lora import Adapters
from gpucache.engines.vllm.identity.media import first_chosen_id
from gpucache.engines.vllm.scheduling.controls import ControlReader, Controls
from gpucache.engines.vllm.scheduling.costs import Hit
from gpucache.engines.vllm.scheduling.groups import Group
from gpucache.engines.vllm.scheduling.hand_over import Awaited, awaited_by

Keys = list[list[bytes]]  # by group


@dataclass(frozen=True, slots=True)
class Query:
    """A request's keys under one set of contracts, with the answer for each cache group."""

    keys: Keys
    answers: list[Future[bytes]]  # Other requests may share them.
    starts: list[int]  # where this request's part of each answer begins
    is_released: bool
    is_probe: bool  # whether it has only the request's first block


@dataclass(frozen=True, slots=True)
class Lookup:
    """One request's lookup: under today's contracts, and perhaps under the released ones."""

    queries: list[Query]
    asked_at: float


@dataclass(slots=True)
class RequestState:
    """What holds since the request's arrival or its latest preemption."""

    request: Any
    preemptions: int
    adapter_stamp: bytes
    most_tokens: int  # From here on, vLLM's hashes do not identify the KV.
    hand_over: Awaited | None  # what a prefill engine is storing for it
    controls: Controls
    lookup: Lookup | None = None
    was_considered: bool = False  # whether vLLM has asked what it could load
    local_tokens: int = 0
    choice: tuple[Query, Hit] | None = None
    fork_tokens: int = 0  # where it leaves earlier requests, if no window or state is stored there
    admitted: bool = False  # Once this is set, a failed load is recomputed and not retried.
    loaded_head_tokens: int = 0  # how many of its first tokens all come from this connector
    has_old_kv: bool = False  # whether some of its KV may be of earlier weights
    # These are the keys derived so far for these weights. Groups of one block size share them.
    keys: dict[tuple[int, bool], list[bytes]] = field(default_factory=dict)

    @property
    def held_tokens(self) -> int:
        """How many tokens' KV is in the request's pages when vLLM admits it."""
        return int(self.request.num_computed_tokens or self.local_tokens)


class Requests:
    """The state of every unfinished request, with the groups and weights that its keys depend on.

    Only the scheduler's thread calls it. While the weights have no name, no request is cacheable.
    """

    def __init__(self, config: Any, counts: Counter[str]) -> None:
        media = config.model_config.multimodal_config
        # With both of its own caches off, vLLM numbers images instead of hashing them.
        hashes_media = config.cache_config.enable_prefix_caching or (
            media and media.mm_processor_cache_gb
        )
        options = config.kv_transfer_config.kv_connector_extra_config
        self._trusts_media_ids = hashes_media and options.get("trust_media_uuids", False)
        self._controls = ControlReader(options, counts)
        self.adapters = Adapters()
        self.states: dict[str, RequestState] = {}
        self.groups: list[Group] = []
        self.unit_tokens = 1  # This many tokens fill whole blocks in every group.
        self.weights: bytes | None = None

    def set_groups(self, groups: list[Group]) -> None:
        self.groups, self.unit_tokens = groups, math.lcm(*(each.block_tokens for each in groups))

    def set_weights(self, name: bytes | None) -> None:
        self.weights = name
        for state in self.states.values():
            state.lookup, state.keys, state.has_old_kv = None, {}, state.admitted

    def state_of(self, request: Any) -> RequestState:
        state = self.states.get(request.request_id)
        if state is None or state.preemptions != request.num_preemptions:
            chosen_at = None if self._trusts_media_ids else first_chosen_id(request)
            state = self.states[request.request_id] = RequestState(
                request,
                request.num_preemptions,
                self.adapters.stamp(request.lora_request),
                sys.maxsize if chosen_at is None else chosen_at,
                None if request.num_preemptions else awaited_by(request),
                state.controls if state else self._controls.read(request),
            )
        return state

    def check_adapter(self, state: RequestState) -> None:
        """Notices if the request's adapter may have changed since the request arrived."""
        if (stamp := self.adapters.stamp(state.request.lora_request)) != state.adapter_stamp:
            state.adapter_stamp, state.lookup, state.keys = stamp, None, {}

    def is_cacheable(self, request: Any) -> bool:
        """Whether the request may use the cache, which needs hashes that fully identify its KV."""
        return (
            self.weights is not None
            and not request.resumable  # A streaming session rewrites its last token in place.
            and not self.adapters.was_replaced(request.lora_request)
        )

    def whole_block_tokens(self, state: RequestState, tokens: int) -> int:
        """How many of the first `tokens` are hashed and fill whole blocks in every group."""
        hashed = len(state.request.block_hashes) * self.groups[0].hash_tokens
        return int(min(tokens, hashed, state.most_tokens) // self.unit_tokens * self.unit_tokens)

    def keys(self, state: RequestState, tokens: int, released: Sequence[Group] = ()) -> Keys:
        """The keys of the first `tokens`, under the `released` groups' contracts if given."""
        assert self.weights is not None
        prefix = state.adapter_stamp if released else self.weights + state.adapter_stamp
        by_group = []
        for group in released or self.groups:
            keys = state.keys.setdefault((group.block_tokens, bool(released)), [])
            group.extend_keys(keys, prefix, state.request.block_hashes, tokens)
            by_group.append(keys[: tokens // group.block_tokens])
        return by_group
