"""Sends a set of requests, and turns their answers into figures. A child's event loop."""

import asyncio
import math
import time
from collections.abc import Sequence

from .engine import Answer, Engine

Figures = dict[str, float]


async def measure(
    engine: Engine, prompts: Sequence[list[int]], new_tokens: int, at_once: int
) -> tuple[Figures, list[Answer]]:
    """Sends the prompts in order, `at_once` at a time. Saves that outlast them are not timed."""
    slots = asyncio.Semaphore(at_once)

    async def ask(prompt: list[int]) -> Answer:
        async with slots:
            return await engine.ask(prompt, new_tokens)

    computed_before = await engine.computed_tokens()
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
    return figures, answers


def server_shares(engine: Engine, answers: list[Answer]) -> Figures:
    """What a gpucache server saw since the last call, in which time the engine gave `answers`."""
    if engine.server is None:
        return {}
    traffic, size, shares = engine.server.take_traffic(), engine.block_tokens, {}
    new_blocks = sum(
        (each.prompt_tokens + len(each.tokens) - 1) // size - each.cached_tokens // size
        for each in answers
    )
    if new_bytes := new_blocks * size * engine.model.kv_bytes_per_token:
        shares["saved_percent"] = 100 * traffic.saved_bytes / new_bytes
    if engine.cache.has_gpu_tier and traffic.hit_blocks:
        shares["gpu_tier_percent"] = 100 * traffic.gpu_tier_hit_blocks / traffic.hit_blocks
    return shares


def _percentiles_ms(name: str, times_s: list[float]) -> Figures:
    ordered = sorted(times_s)
    return {
        f"{name}_p{percent}_ms": 1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1]
        for percent in (50, 99)
        if ordered
    }
