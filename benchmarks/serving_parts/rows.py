"""The kinds of work that are measured. A child's event loop.

Most counts of requests are those for the full sizes, and scale with the room of vLLM's own cache.
Every cache gets the same prompts, and no two rows or repeats share one.
"""

import random
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from .engine import Engine
from .figures import Figures, Tally
from .sizes import Sizes

_SPARE_TOKENS = 256  # for the unused end of a request's last block
_OF_SAVES = ("saved_percent", "kept_gb_per_s", "link_kept_percent", "link_up_percent")
_OF_LOADS = ("hit_percent", "fetched_percent", "gpu_tier_percent")


class Row(Protocol):
    def fits(self, sizes: Sizes) -> bool: ...

    def title(self, sizes: Sizes) -> str: ...

    def repeats(self, engine: Engine, draw: random.Random) -> AsyncIterator[Figures]:
        """Measures one more repeat each time that it is asked for one."""


@dataclass(frozen=True, slots=True)
class FirstToken:
    """A lone request for a prompt that was seen before. A repeat is the median of `tries`."""

    tokens: int
    tries: int

    def fits(self, sizes: Sizes) -> bool:
        # The check asks for a few tokens after a prompt of this length.
        return self.tokens + 16 <= sizes.request_tokens

    def title(self, sizes: Sizes) -> str:
        return f"First token, {self.tokens >> 10}K cached"

    async def repeats(self, engine: Engine, draw: random.Random) -> AsyncIterator[Figures]:
        prompt, tally = engine.random_tokens(draw, self.tokens), Tally(engine)

        async def ask_again() -> Figures:
            engine.end_turn()
            if not engine.cache.is_resident:
                await engine.forget()
            return (await tally.measure([prompt], 1, 1))[0]

        opening, _ = await tally.measure([prompt], 1, 1)
        saves = {name: value for name, value in opening.items() if name in _OF_SAVES}
        if engine.cache.connector:
            await ask_again()  # A first load may pay for what later ones do not, such as promotion.
        while True:
            tries = [await ask_again() for _ in range(self.tries)]
            yield {
                "first_token_ms": statistics.median(each["first_token_p50_ms"] for each in tries),
                **{name: min(e[name] for e in tries) for name in _OF_LOADS if name in tries[0]},
                **saves,
            }


@dataclass(frozen=True, slots=True)
class Chats:
    """Conversations that together outgrow vLLM's own cache. A repeat is one more turn of each.

    Their opening turn is not timed. They begin anew before they would outgrow the host's cache.
    """

    name: str
    count: int
    opening_tokens: int
    at_once: int
    turns: int = 3
    question_tokens: int = 64
    new_tokens: int = 32

    @property
    def request_tokens(self) -> int:
        """The most tokens in one of its requests, with the output."""
        turn_tokens = self.question_tokens + self.new_tokens
        return self.opening_tokens + self.new_tokens + self.turns * turn_tokens

    def fits(self, sizes: Sizes) -> bool:
        return self.request_tokens <= sizes.request_tokens

    def counts(self, sizes: Sizes) -> tuple[int, int]:
        """How many conversations there are, and how many run at once."""
        return sizes.scaled(self.count), sizes.scaled(self.at_once)

    def title(self, sizes: Sizes) -> str:
        return f"{self.name}: {self.opening_tokens:,} tokens, {self.counts(sizes)[1]} at once"

    async def repeats(self, engine: Engine, draw: random.Random) -> AsyncIterator[Figures]:
        count, at_once = self.counts(engine.sizes)
        while True:
            chats = [engine.random_tokens(draw, self.opening_tokens) for _ in range(count)]
            tally = Tally(engine)
            for turn in range(1 + self.turns):
                figures, answers = await tally.measure(chats, self.new_tokens, at_once)
                engine.end_turn()
                if turn:
                    yield figures
                for chat, answer in zip(chats, answers, strict=True):
                    chat += answer.tokens + engine.random_tokens(draw, self.question_tokens)


@dataclass(frozen=True, slots=True)
class LongDecodes(Chats):
    """Conversations that all stay in vLLM's own cache, so that a connector can only cost.

    They show any work that grows with the length of a chain. Their count does not scale.
    """

    def fits(self, sizes: Sizes) -> bool:
        has_room = self.count * (self.request_tokens + _SPARE_TOKENS) <= sizes.kv_tokens
        return has_room and self.request_tokens <= sizes.request_tokens

    def counts(self, sizes: Sizes) -> tuple[int, int]:
        return self.count, self.at_once


@dataclass(frozen=True, slots=True)
class NoHits:
    """Prompts that never come back, so that a cache can only cost. A repeat is `count` of them."""

    name: str
    count: int
    prompt_tokens: int
    new_tokens: int
    at_once: int

    def fits(self, sizes: Sizes) -> bool:
        return self.prompt_tokens + self.new_tokens <= sizes.request_tokens

    def title(self, sizes: Sizes) -> str:
        return (
            f"{self.name}: {self.prompt_tokens:,} tokens in, {self.new_tokens} out, "
            f"{sizes.scaled(self.at_once)} at once"
        )

    async def repeats(self, engine: Engine, draw: random.Random) -> AsyncIterator[Figures]:
        count, at_once = map(engine.sizes.scaled, (self.count, self.at_once))
        while True:
            prompts = [engine.random_tokens(draw, self.prompt_tokens) for _ in range(count)]
            figures, _ = await Tally(engine).measure(prompts, self.new_tokens, at_once)
            yield figures


ROWS: dict[str, Row] = {
    "first-token-1k": FirstToken(1 << 10, tries=3),
    "first-token-8k": FirstToken(8 << 10, tries=1),
    "first-token-32k": FirstToken(32 << 10, tries=1),
    "chats-long": Chats("Long chats", count=32, opening_tokens=7000, at_once=12),
    "chats-short": Chats("Short chats", count=192, opening_tokens=1000, at_once=64),
    "no-hits-prefill": NoHits(
        "No hits, prefill-heavy", count=64, prompt_tokens=2048, new_tokens=16, at_once=32
    ),
    "no-hits-decode": NoHits(
        "No hits, decode-heavy", count=256, prompt_tokens=128, new_tokens=256, at_once=128
    ),
    "long-decodes": LongDecodes(
        "Long decodes", count=32, opening_tokens=32 << 10, at_once=32, new_tokens=512
    ),
}
