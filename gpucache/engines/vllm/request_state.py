"""What the connector's scheduler knows of one request. The scheduler's thread uses it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from gpucache.engines.vllm.costs import Hit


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
