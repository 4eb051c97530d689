"""Sends a set of requests, and turns their answers into figures. A child's event loop."""

import asyncio
import math
import time
from collections.abc import Sequence

from .engine import Answer, Engine
from .link import Link

Figures = dict[str, float]


async def measure(
    engine: Engine, prompts: Sequence[list[int]], new_tokens: int, at_once: int
) -> tuple[Figures, list[Answer]]:
    """Sends the prompts in order, `at_once` at a time. Saves that outlast them are not timed."""
    slots = asyncio.Semaphore(at_once)

    async def ask(prompt: list[int]) -> Answer:
        async with slots:
            return await engine.ask(prompt, new_tokens)

    computed_before = engine.computed_tokens()
    started = time.perf_counter()
    answers = await asyncio.gather(*map(ask, prompts))
    took_s = time.perf_counter() - started
    computed_tokens = engine.computed_tokens() - computed_before
    await engine.settle()

    # Every output token but a request's last goes through the model too.
    prefill_tokens = computed_tokens - len(answers) * (new_tokens - 1)
    figures = {
        "requests_per_s": len(answers) / took_s,
        **_percentiles_ms("first_token", [each.first_token_s for each in answers]),
        **_percentiles_ms("gap", [gap_s for each in answers for gap_s in each.gaps_s]),
        "hit_percent": max(0.0, 100 - 100 * prefill_tokens / sum(map(len, prompts))),
    }
    return figures, answers


class Tally:
    """Measures one set of conversations, turn after turn, and adds what a gpucache server kept.

    A turn's saves are set against the blocks that the server lacked. The blocks that were computed
    would be the wrong measure, since a connector may decline a hit and compute what is stored.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stored_bytes = 0.0

    async def measure(
        self, prompts: Sequence[list[int]], new_tokens: int, at_once: int
    ) -> tuple[Figures, list[Answer]]:
        """As `measure`. The prompts continue those of the last call."""
        await self._engine.begin_turn()
        engine, started = self._engine, time.perf_counter()
        figures, answers = await measure(engine, prompts, new_tokens, at_once)
        if engine.server is None:
            return figures, answers
        traffic, size = engine.server.take_traffic(), engine.block_tokens
        if link := engine.server.link:
            kept_bytes = traffic.saved_bytes / traffic.packing_ratio
            figures |= _link_shares(link, kept_bytes, time.perf_counter() - started)
        if traffic.packing_ratio > 1:
            figures["packing_ratio"] = traffic.packing_ratio
        blocks = sum((len(prompt) + new_tokens - 1) // size for prompt in prompts)
        block_bytes = size * engine.model.kv_bytes_per_token
        saved_bytes = traffic.saved_bytes - traffic.copied_blocks * block_bytes
        lacked_bytes = blocks * block_bytes - self._stored_bytes
        self._stored_bytes += saved_bytes
        # A member also saves declined hits, which only the other one had.
        if lacked_bytes > 0 and not (engine.cache.has_members and traffic.copied_blocks):
            figures["saved_percent"] = 100 * saved_bytes / lacked_bytes
        if engine.cache.has_members:
            figures["fetched_percent"] = 100 * traffic.copied_blocks / max(1, blocks)
        if engine.cache.has_gpu_tier and traffic.hit_blocks:
            figures["gpu_tier_percent"] = 100 * traffic.gpu_tier_hit_blocks / traffic.hit_blocks
        return figures, answers


def _link_shares(link: Link, kept_bytes: float, took_s: float) -> Figures:
    """`took_s` runs from the first request to the end of the last save."""
    assert link.rates is not None
    shares = {
        "kept_gb_per_s": kept_bytes / took_s / 1e9,
        "link_kept_percent": 100 * kept_bytes / took_s / link.rates.up_bytes_per_s,
    }
    if carried := link.take_carried():
        shares["link_up_percent"] = 100 * carried.up_bytes / took_s / link.rates.up_bytes_per_s
        down_bytes_per_s = carried.down_bytes / took_s
        shares["link_down_percent"] = 100 * down_bytes_per_s / link.rates.down_bytes_per_s
    return shares


def _percentiles_ms(name: str, times_s: list[float]) -> Figures:
    ordered = sorted(times_s)
    return {
        f"{name}_p{percent}_ms": 1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1]
        for percent in (50, 99)
        if ordered
    }
