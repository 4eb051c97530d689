"""Sends a set of requests, and turns their answers into figures. A child's event loop."""

import asyncio
import math
import time
from collections.abc import Sequence

from .engine import Answer, Engine
from .server import Counters

Figures = dict[str, float]


async def measure(
    engine: Engine, prompts: Sequence[list[int]], new_tokens: int, at_once: int
) -> tuple[Figures, list[Answer]]:
    """Sends the prompts in order, `at_once` at a time. Saves that outlast them are not timed."""
    slots = asyncio.Semaphore(at_once)

    async def ask(prompt: list[int]) -> Answer:
        async with slots:
            return await engine.ask(prompt, new_tokens)

    counters, computed_before = engine.counters(), await engine.computed_tokens()
    started = time.perf_counter()
    answers = await asyncio.gather(*map(ask, prompts))
    took_s = time.perf_counter() - started
    computed_tokens = await engine.computed_tokens() - computed_before
    await engine.settle()

    # Every output token but a request's last goes through the model too.
    prefill_tokens = computed_tokens - len(answers) * (new_tokens - 1)
    figures = {
        "requests_per_s": len(answers) / took_s,
        **_percentiles_ms("first_token", [each.first_token_s for each in answers]),
        **_percentiles_ms("gap", [gap_s for each in answers for gap_s in each.gaps_s]),
        "hit_percent": max(0.0, 100 - 100 * prefill_tokens / sum(map(len, prompts))),
    }
    if counters is not None:
        figures |= _server_shares(engine, answers, counters, engine.counters())
    return figures, answers


def _percentiles_ms(name: str, times_s: list[float]) -> Figures:
    ordered = sorted(times_s)
    return {
        f"{name}_p{percent}_ms": 1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1]
        for percent in (50, 99)
        if ordered
    }


def _server_shares(
    engine: Engine, answers: list[Answer], before: Counters, after: Counters
) -> Figures:
    size, shares = engine.block_tokens, {}
    new_blocks = sum(
        (each.prompt_tokens + len(each.tokens) - 1) // size - each.cached_tokens // size
        for each in answers
    )
    if new_bytes := new_blocks * size * engine.model.kv_bytes_per_token:
        shares["saved_percent"] = 100 * (after.saved_bytes - before.saved_bytes) / new_bytes
    if engine.cache.has_gpu_tier and (hit_blocks := after.hit_blocks - before.hit_blocks):
        from_gpu = after.gpu_tier_hit_blocks - before.gpu_tier_hit_blocks
        shares["gpu_tier_percent"] = 100 * from_gpu / hit_blocks
    return shares
