"""Decides how much of a hit pays, from measured rates. The scheduler's thread runs it.

It does no I/O and does not import vLLM.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpucache import Source
from gpucache.engines.vllm.scheduling.groups import Group, longest_hit

Sources = NDArray[np.uint8]  # a `Source` for each key
BySource = dict[Source, int]  # a number of bytes for each source that has any

# A load's time has a fixed part, which says nothing about its source's rate. That part may be as
# long as the second figure, which matters if short loads are to judge a far longer one.
_LEAST_OVERHEAD_S, _MOST_OVERHEAD_S, _FAR_LONGER = 0.005, 0.03, 4
# The shared path is nearly always fast, and starts with the credit of this much loaded at once.
_SHARED_CREDIT_BYTES = 4 << 30
# Computing takes the GPU from every other request too, so a load may queue this long for free.
_FREE_QUEUE_S = 0.25
# The end of a load is reported with a step's output, which may be two long steps later. So a queue
# is taken to empty at its source's rate, but by no more than this ahead of the reports.
_MOST_UNREPORTED_S = 0.5
_SAMPLES, _SAMPLE_LIFE_S = 16, 5.0
# A source that does not pay is tried again after ten times its last load's time, within these.
_LEAST_RETRY_S, _MOST_RETRY_S, _RETRY_FACTOR = _SAMPLE_LIFE_S, 30.0, 10
# That trial loads as much as would take this long at the source's last rate. It is well above a
# store's latency, which counts into that rate, or else trials would never grow.
_TRIAL_S = 1.0


@dataclass(frozen=True, slots=True)
class Hit:
    """What to load for a request: the blocks up to `tokens`, of the `offered_tokens` stored."""

    tokens: int
    offered_tokens: int
    size_bytes: BySource


@dataclass(slots=True)
class _Link:
    """One source's latest loads, each with its end, seconds and bytes, and what is queued on it."""

    samples: deque[tuple[float, float, int]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    s_per_byte: float = 0.0  # 0 until it has been measured
    least_s_per_byte: float = 0.0  # for a load that is far longer than `longest_bytes`
    longest_bytes: int = 0
    retry_at: float = math.inf
    queued_bytes: int = 0  # of the loads whose end has not been reported
    idle_at: float = -math.inf  # when those should have ended

    def queued_s(self, now: float) -> float:
        reported_s = self.queued_bytes * self.s_per_byte
        return min(reported_s, max(self.idle_at - now, reported_s - _MOST_UNREPORTED_S, 0.0))


class Costs:
    """The measured times of computing and of loading from each source, and the work in hand.

    Only the scheduler's thread calls it. Until both have been measured, every hit is taken. A
    measurement that is wrong costs time and nothing else, and a few trials replace it.
    """

    def __init__(self) -> None:
        self._links = {source: _Link() for source in Source if source}
        self._loading: dict[str, BySource] = {}  # by request
        # A long step takes less time for each token, so this is by the step's size class.
        self._s_per_token: dict[int, float] = {}
        self._step_tokens = 0

    def choose(
        self, groups: Sequence[Group], sources: Sequence[Sources], local_tokens: int, now: float
    ) -> Hit:
        """The whole hit, the part before a slower source, or nothing: whichever is done first."""
        whole = whole_hit(groups, sources, local_tokens)
        if not self._s_per_token or not whole.size_bytes:
            return whole
        faster = [Source(each - 1) for each in sorted(whole.size_bytes, reverse=True)]
        hits = [whole, *(_hit(groups, sources, local_tokens, each) for each in faster)]
        best, paying = (
            max(hits, key=lambda hit: self._gain_s(hit, local_tokens, now, with_trials=each))
            for each in (True, False)
        )
        if paying.tokens < best.tokens:
            trial = self._trial(groups, sources, local_tokens, paying.tokens)
            # A window or a state may be stored only at the end of the whole hit.
            best = trial if paying.tokens < trial.tokens < best.tokens else best
        return Hit(best.tokens, whole.tokens, best.size_bytes)

    def will_load(self, request_id: str, size_bytes: BySource, now: float) -> None:
        self._loading[request_id] = size_bytes
        for source, size in size_bytes.items():
            link = self._links[source]
            link.idle_at = now + link.queued_s(now) + size * link.s_per_byte
            link.queued_bytes += size

    def will_compute(self, tokens: int) -> None:
        """A request that comes later in the same step would have to wait for these tokens."""
        self._step_tokens += tokens

    def next_step(self) -> None:
        self._step_tokens = 0

    def load_ended(self, request_id: str) -> None:
        for source, size in self._loading.pop(request_id, {}).items():
            self._links[source].queued_bytes -= size

    def loaded(self, source: Source, size_bytes: int, seconds: float, now: float) -> None:
        link = self._links[source]
        while link.samples and link.samples[0][0] <= now - _SAMPLE_LIFE_S:
            link.samples.popleft()
        link.samples.append((now, seconds, size_bytes))
        times_s, sizes = sorted(each[1] for each in link.samples), [e[2] for e in link.samples]
        total_bytes, link.longest_bytes = max(sum(sizes), 1), max(sizes)
        if source is Source.SHARED:  # The first load from a segment also maps and pins it.
            times_s, total_bytes = times_s[:-1], total_bytes + _SHARED_CREDIT_BYTES
        link.s_per_byte, link.least_s_per_byte = (
            sum(max(0.0, took_s - overhead_s) for took_s in times_s) / total_bytes
            for overhead_s in (_LEAST_OVERHEAD_S, _MOST_OVERHEAD_S)
        )
        link.retry_at = now + min(max(_RETRY_FACTOR * seconds, _LEAST_RETRY_S), _MOST_RETRY_S)

    def computed(self, tokens: int, seconds: float) -> None:
        size_class, s_per_token = _size_class(tokens), seconds / tokens
        before = self._s_per_token.get(size_class, s_per_token)
        self._s_per_token[size_class] = (before + s_per_token) / 2

    def _trial(
        self, groups: Sequence[Group], sources: Sequence[Sources], local_tokens: int, tokens: int
    ) -> Hit:
        """The hit that goes beyond `tokens` by a trial's time."""
        s_per_byte = np.array([0.0, *(link.s_per_byte for link in self._links.values())])
        kept = []
        for group, own in zip(groups, sources, strict=True):
            times_s = s_per_byte[own] * group.contracts[0].block_bytes
            times_s[: tokens // group.block_tokens] = 0
            kept.append(own * (times_s.cumsum() - times_s < _TRIAL_S / len(groups)))
        return whole_hit(groups, kept, local_tokens)

    def _gain_s(self, hit: Hit, local_tokens: int, now: float, *, with_trials: bool) -> float:
        """How much sooner the request has these tokens' KV if it loads them."""
        if not (tokens := hit.tokens - local_tokens):
            return 0.0
        nearest = min(self._s_per_token, key=lambda each: abs(each - _size_class(tokens)))
        s_per_token, load_s = self._s_per_token[nearest], 0.0
        for source, size in hit.size_bytes.items():
            link = self._links[source]
            if link.queued_bytes or not with_trials or now < link.retry_at:
                is_known = size <= _FAR_LONGER * link.longest_bytes
                s_per_byte = link.s_per_byte if is_known else link.least_s_per_byte
                load_s += size * s_per_byte + max(0.0, link.queued_s(now) - _FREE_QUEUE_S)
        return tokens * s_per_token - max(0.0, load_s - self._step_tokens * s_per_token)


def whole_hit(groups: Sequence[Group], sources: Sequence[Sources], local_tokens: int) -> Hit:
    return _hit(groups, sources, local_tokens, max(Source))


def _hit(
    groups: Sequence[Group], sources: Sequence[Sources], local_tokens: int, slowest: Source
) -> Hit:
    """The longest hit that needs no source slower than `slowest`."""
    tokens, size_bytes = local_tokens, {}
    if slowest:
        stored = [(each != 0) & (each <= int(slowest)) for each in sources]
        tokens = longest_hit(groups, stored, local_tokens)
    if tokens > local_tokens:
        sizes = sum(
            np.bincount(each[group.needed(local_tokens, tokens)], None, len(Source))
            * group.contracts[0].block_bytes
            for group, each in zip(groups, sources, strict=True)
        )
        size_bytes = {Source(n): size for n, size in enumerate(np.asarray(sizes).tolist()) if size}
    return Hit(tokens, tokens, size_bytes)


def _size_class(tokens: int) -> int:
    return tokens.bit_length() // 2
