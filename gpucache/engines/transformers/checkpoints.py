"""Takes checkpoints of windows and states during one call. The caller's thread runs it."""

from collections.abc import Iterable
from typing import Any

import torch

from gpucache.engines.transformers.blocks import Checkpoint, StoredCache
from gpucache.engines.transformers.layout import Layout
from gpucache.engines.transformers.model import prefill

# A model that resumes a token at a time may always take this many steps, and beyond that one step
# for so many restored tokens.
_FREE_STEPS, _TOKENS_PER_STEP = 64, 16


def is_worth_resuming(layout: Layout, prompt: torch.Tensor, tokens: int) -> bool:
    """Whether to go on from a cache of `tokens` tokens, rather than prefill the whole prompt."""
    steps = prompt.shape[1] - tokens
    return not layout.resumes_by_token or steps <= max(_FREE_STEPS, tokens // _TOKENS_PER_STEP)


class Recorder:
    """The checkpoints of one call of `generate`, on the caller's thread.

    It takes those within the prompt in `prefill`. As a logits processor, it then takes one where
    the prompt ends with a block, and keeps the one at the answer's last whole block. It stores
    nothing itself, so a call that fails leaves no trace.
    """

    def __init__(
        self, model: Any, layout: Layout, stored: StoredCache, kv: Any, prompt: torch.Tensor
    ) -> None:
        self._model, self._layout, self._stored, self._kv = model, layout, stored, kv
        self._prompt = prompt
        self._block_tokens = stored.contract.block_tokens
        self._in_prompt: list[Checkpoint | None] = []
        self._in_answer: Checkpoint | None = None

    def prefill(self, restored: int, stops: Iterable[int]) -> None:
        """Computes from `restored` blocks up to each of `stops`, and leaves `generate` the rest."""
        held = restored * self._block_tokens
        for blocks in sorted(stops):
            tokens = blocks * self._block_tokens
            if tokens > held and is_worth_resuming(self._layout, self._prompt, tokens):
                self._compute(held, tokens)
                self._in_prompt.append(self._stored.checkpoint(self._kv, blocks))
                held = tokens
        if held and self._layout.resumes_by_token:
            self._compute(held, self._prompt.shape[1] - 1)

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        blocks, rest = divmod(tokens.shape[1], self._block_tokens)
        if not rest and tokens.shape[1] == self._prompt.shape[1]:
            self._in_prompt.append(self._stored.checkpoint(self._kv, blocks))
        elif not rest:
            self._in_answer = self._stored.checkpoint(self._kv, blocks)
        return scores

    def checkpoints(self, most_blocks: int) -> list[Checkpoint]:
        taken = [*self._in_prompt, self._in_answer]
        return [each for each in taken if each and each.blocks <= most_blocks]

    def _compute(self, start: int, stop: int) -> None:
        model, prompt = self._model, self._prompt.to(self._layout.device)
        step = 1 if start and self._layout.resumes_by_token else stop - start
        for at in range(start, stop, step):
            prefill(model, self._kv, prompt[:, : at + step], at, logits=False)
