"""Runs a model on a few tokens to see whether its cache can be restored. The caller's thread.

The checks judge the logits, so they hold whatever the config's fields are called.
"""

import contextlib
import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig

from gpucache import InvalidArgument
from gpucache.engines.transformers.layout import Layout, fields_of, is_data
from gpucache.engines.transformers.model import (
    cache_keyword,
    is_multimodal,
    prefill,
    refusal,
    takes,
    unwrapped,
)

_HEAD_TOKENS = 4
# Rounding may move the logits by this share of what other tokens move them by. In 16 bits, a deep
# mixture of experts can reach a quarter, while attention to later tokens gives about one or more.
_FLOAT32_TOLERANCE, _COARSE_TOLERANCE = 0.01, 0.5


def probe(model: Any, block_tokens: int) -> Layout:
    """Returns the layout of the model's cache, or raises InvalidArgument."""
    try:
        with _as_in_generation(model):
            return _probe(model, block_tokens)
    except (InvalidArgument, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        why = str(error).strip().partition("\n")[0][:200]
        raise refusal(model, f"a trial on text failed ({type(error).__name__}: {why})") from error


def _probe(model: Any, block_tokens: int) -> Layout:
    inner = unwrapped(model)
    short, long = _new_cache(model), _new_cache(model)
    # A layer that compresses groups of tokens shows its layout only after whole groups.
    compresses = any(hasattr(layer, "compressed_states") for layer in short.layers)
    head = block_tokens if compresses else _HEAD_TOKENS
    tokens, other_tokens = _prompts(inner, head)
    prefill(model, short, tokens[:, :head], 0)
    logits = prefill(model, long, tokens, 0)
    # This run also overwrites any state that the model keeps outside its cache.
    other_logits = prefill(model, _new_cache(model), other_tokens, 0)

    coarse = inner.dtype.itemsize < 4 or hasattr(inner.config, "quantization_config")
    tolerance = _COARSE_TOLERANCE if coarse else _FLOAT32_TOLERANCE
    allowed = tolerance * _distance(logits[:, head:], other_logits[:, head:])
    if not math.isfinite(allowed):
        raise refusal(model, "its logits are not finite")
    pairs = [(logits, other_logits), *_with_token_types(model, tokens, other_tokens, logits)]
    if not all(_distance(a[:, :head], b[:, :head]) <= allowed for a, b in pairs):
        raise refusal(model, "its attention is not causal, so a token's KV depends on later ones")

    try:
        layout = Layout.of(short, long, head, inner.device)
    except ValueError as error:
        raise refusal(model, str(error)) from None
    if _has_states_in_modules(inner):
        raise refusal(model, "it keeps a recurrent state outside its cache")
    if not layout.series and _tokens_computed(model, short, tokens) != head:
        why = "this version of transformers computes a cache's tokens again, and 5.27 does not"
        raise refusal(model, why)
    for by_token in (False, True) if layout.states else (False,):
        layout = dataclasses.replace(layout, resumes_by_token=by_token)
        if _resumes(model, layout, short, tokens, logits, allowed):
            return layout
    raise refusal(model, "it does not go on from its cache as it does from the whole prompt")


def _with_token_types(
    model: Any, tokens: torch.Tensor, other_tokens: torch.Tensor, untyped: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """A prefix LM is causal until token types, which its tokenizer gives, mark the prompt."""

    def run(ids: torch.Tensor, kind: int) -> Any:
        return prefill(model, _new_cache(model), ids, 0, token_type_ids=torch.full_like(ids, kind))

    if not takes(model, "token_type_ids"):
        return
    if is_multimodal(model):
        # Type 1 is media, which is never cached. Type 0 is text, and must mean the same as none.
        yield untyped, run(other_tokens, 0)
    else:
        # A type that the model cannot embed raises, and on a GPU it ends the CUDA context.
        kinds = (0,) if getattr(model.config, "type_vocab_size", None) == 1 else (0, 1)
        yield from ((run(tokens, kind), run(other_tokens, kind)) for kind in kinds)


def _resumes(
    model: Any, layout: Layout, short: Any, tokens: torch.Tensor, logits: Any, allowed: float
) -> bool:
    """Whether a copy of `short`, the cache of the first half of `tokens`, leads to `logits`."""
    head = tokens.shape[1] // 2
    tensors = {place: each for place, each in fields_of(short).items() if is_data(each)}

    def resume(altered: str | None) -> torch.Tensor:
        copies = {at: e + 1 if at.field == altered else e.clone() for at, e in tensors.items()}
        layout.fill(kv := _new_cache(model), head, copies)
        step = 1 if layout.resumes_by_token else head
        starts = range(head, 2 * head, step)
        return torch.cat([prefill(model, kv, tokens[:, : at + step], at) for at in starts], dim=1)

    resumed = resume(None)
    if not _distance(logits[:, head:], resumed) <= allowed:
        return False
    # A model that ignores its recurrent state can come this close after so few tokens.
    recurrent = any(each.place.field == "recurrent_states" for each in layout.states)
    return not (recurrent and torch.equal(resume("recurrent_states"), resumed))


class _Embedded(Exception):
    """It ends `generate` before anything is computed, and carries the number of tokens."""


def _tokens_computed(model: Any, kv: Any, tokens: torch.Tensor) -> int:
    """How many of `tokens` `generate` computes. A cache of states may not tell its length."""

    def stop(_: Any, inputs: tuple[torch.Tensor]) -> None:
        raise _Embedded(inputs[0].shape[1])

    arguments = {cache_keyword(model): kv, "attention_mask": torch.ones_like(tokens)}
    # `generate` fills a config that it is given from the model's, whose settings could upset this.
    inner, usual = unwrapped(model), unwrapped(model).generation_config
    try:
        inner.generation_config = GenerationConfig(max_new_tokens=1)
        with inner.get_input_embeddings().register_forward_pre_hook(stop):
            inner.generate(input_ids=tokens, **arguments)
    except _Embedded as embedded:
        return int(embedded.args[0])
    finally:
        inner.generation_config = usual
    raise ValueError("its generate embeds no token")


def _has_states_in_modules(model: Any) -> bool:
    """The logits show this too, but in 16 bits it can pass for rounding."""
    fields = (item for module in model.modules() for item in vars(module).items())
    return any(name.endswith(("_state", "_states")) and is_data(each) for name, each in fields)


def _new_cache(model: Any) -> Any:
    return DynamicCache(config=model.config)


def _prompts(model: Any, head: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two prompts of twice `head` tokens, which share their first half."""
    size = model.config.get_text_config(decoder=True).vocab_size
    # Special tokens lie at either end of a vocabulary.
    ids = random.Random(0).choices(range(size // 8, size * 3 // 4), k=3 * head)
    both = torch.tensor([ids[: 2 * head], ids[:head] + ids[2 * head :]], device=model.device)
    return both[:1], both[1:]


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The median over tokens, because rounding can send a single token to another expert."""
    # Some models set the logits of tokens that they never give to minus infinity.
    difference = (a.float() - b.float()).masked_fill(a == b, 0)
    return float(difference.square().sum(-1).sqrt().median())


@contextlib.contextmanager
def _as_in_generation(model: Any) -> Iterator[None]:
    training = [each for each in model.modules() if each.training]
    for each in training:
        each.training = False
    try:
        with torch.autocast(unwrapped(model).device.type, enabled=False):
            yield
    finally:
        for each in training:
            each.training = True
