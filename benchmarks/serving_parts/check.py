"""The check that a load gives the answer of vLLM's own cache, and the control of that check.

It works from outside the cache, so every connector gets the same one. A child's event loop.
"""

import enum
import random
from collections.abc import Iterable
from dataclasses import dataclass

from .engine import Engine

_NEW_TOKENS = 8
# A prompt ends inside a block. At a block's end vLLM's own cache computes that block again, while
# some connectors load it, and the two ways may round differently.
_TAIL_TOKENS = 5
_ATTEMPTS = 3  # a cache may drop a save, which is no wrong answer
_CONTROL_BLOCKS = 16


class Verdict(enum.StrEnum):
    EQUAL = "the answer after a load equals that from vLLM's own cache"
    DIFFERS = "the answer after a load differs from that from vLLM's own cache"
    NOT_LOADED = "the prompt was computed again and not loaded"
    NO_REFERENCE = "vLLM's own cache did not hit, or did not give the same answer twice"


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    verdict: Verdict
    expected: Verdict

    @property
    def passed(self) -> bool:
        return self.verdict is self.expected


@dataclass(frozen=True, slots=True)
class _Outcome:
    tokens: list[int]
    logprobs: list[float]
    computed_tokens: int


async def check_loads(engine: Engine, lengths: Iterable[int]) -> list[Finding]:
    """Checks a prompt of each length, and then that the check notices one altered block."""
    draw, findings = random.Random("check"), []

    async def add(name: str, expected: Verdict, trial, *arguments) -> None:
        for _ in range(_ATTEMPTS):
            verdict = await trial(engine, draw, *arguments)
            if verdict is not Verdict.NOT_LOADED:
                break
        findings.append(Finding(name, verdict, expected))

    for length in lengths:
        await add(f"{length} tokens", Verdict.EQUAL, _load, length)
    # The first of these shows that nothing but the altered block makes the second differ.
    await add("control with no block altered", Verdict.EQUAL, _control, False)
    await add("control with one block altered", Verdict.DIFFERS, _control, True)
    return findings


async def _load(engine: Engine, draw: random.Random, length: int) -> Verdict:
    prompt = engine.random_tokens(draw, length + _TAIL_TOKENS)
    await engine.ask(prompt, 1)
    return await _compare(engine, prompt, "", "")


async def _control(engine: Engine, draw: random.Random, is_altered: bool) -> Verdict:
    """Stores a prompt twice, under two salts, and may give one copy a wrong last block."""
    size, most_tokens = engine.block_tokens, engine.sizes.request_tokens
    blocks = min(_CONTROL_BLOCKS, (most_tokens - _TAIL_TOKENS - _NEW_TOKENS) // size)
    prompt = engine.random_tokens(draw, blocks * size + _TAIL_TOKENS)
    for salt, alters in [("loaded", is_altered), ("reference", False)]:
        await engine.ask(prompt[:-size], 1, salt=salt)
        if alters:
            engine.negate_embeddings()
        await engine.ask(prompt, 1, salt=salt)
        if alters:
            engine.negate_embeddings()
        await engine.settle()
    return await _compare(engine, prompt, "reference", "loaded")


async def _compare(engine: Engine, prompt: list[int], own_salt: str, load_salt: str) -> Verdict:
    """vLLM's own cache holds `prompt` under the first salt, and the connector under the second."""
    await engine.settle()
    own, again = [await _outcome(engine, prompt, own_salt) for _ in range(2)]
    if own != again or own.computed_tokens >= len(prompt):
        return Verdict.NO_REFERENCE
    if engine.server:  # Of two engines, the other one must get the same answer.
        engine.switch()
    await engine.forget(zero_pages=True)
    loaded = await _outcome(engine, prompt, load_salt)
    # With vLLM's own cache empty, a token that was not computed can only have been loaded.
    if loaded.computed_tokens > own.computed_tokens:
        return Verdict.NOT_LOADED
    is_equal = (loaded.tokens, loaded.logprobs) == (own.tokens, own.logprobs)
    return Verdict.EQUAL if is_equal else Verdict.DIFFERS


async def _outcome(engine: Engine, prompt: list[int], salt: str) -> _Outcome:
    before = engine.computed_tokens()
    answer = await engine.ask(prompt, _NEW_TOKENS, logprobs=True, salt=salt)
    return _Outcome(answer.tokens, answer.logprobs, engine.computed_tokens() - before)
