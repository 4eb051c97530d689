"""The demo's steps, each run on the main thread of an engine process."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

import gpucache
from gpucache.cli.demo.outcome import Outcome
from gpucache.engines.transformers import PrefixCache
from gpucache.engines.transformers.model import cache_keyword
from gpucache.measuring import models
from gpucache.measuring.model_plan import BLOCK_TOKENS, NEW_TOKENS, ModelPlan

_TIMEOUT_S = 60.0
_CPU_WARM_UP_TOKENS = 4 * BLOCK_TOKENS
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "max_new_tokens": NEW_TOKENS}


def prepare(model: str, tokens: int | None) -> ModelPlan:
    _silence_transformers()
    return models.plan(model, tokens)


def compute(plan: ModelPlan, address: str, credentials: Path) -> Outcome:
    """Computes and saves the prompt's KV.

    The tokens that it returns come from a second generation that keeps the prefix's KV in place.
    Like a restore, that generation computes only the end of the prompt, so the two round alike.
    """
    with _warm_engine(plan, address, credentials) as (model, prefixes):
        outcome, kv = _timed_run(plan, model, prefixes)
        kv.crop(plan.prefix_tokens - kv.get_seq_length())
        prompt = torch.tensor([plan.prompt], device=model.device)
        kept = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), **{cache_keyword(model): kv}, **_GREEDY
        )
        return dataclasses.replace(outcome, tokens=kept[0, len(plan.prompt) :].tolist())


def restore(plan: ModelPlan, address: str, credentials: Path) -> Outcome:
    with _warm_engine(plan, address, credentials) as (model, prefixes):
        outcome, _ = _timed_run(plan, model, prefixes)
    if (tokenizer := models.load_tokenizer(plan.model)) is None:
        return outcome
    text = tokenizer.decode(outcome.tokens, skip_special_tokens=True)
    return dataclasses.replace(outcome, text=text)


@contextlib.contextmanager
def _warm_engine(
    plan: ModelPlan, address: str, credentials: Path
) -> Iterator[tuple[Any, PrefixCache]]:
    _silence_transformers()
    # cuDNN's attention rounds differently from run to run, which would change tokens by itself.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with gpucache.connect(address, credentials, timeout=_TIMEOUT_S) as client:
            if plan.device == "cuda":
                client.prepare_gpu()  # Segments are then pinned while the model loads.
            model = models.load_model(plan)
            prefixes = PrefixCache(client, model, block_tokens=BLOCK_TOKENS)
            _check_full_attention(plan, model)
            _warm_up(plan, client, prefixes)
            yield model, prefixes
    except torch.cuda.OutOfMemoryError:
        raise gpucache.Unavailable(
            "the GPU is out of memory; give fewer --tokens or a smaller --model"
        ) from None


def _check_full_attention(plan: ModelPlan, model: Any) -> None:
    """The demo compares the KV of the whole prompt, which windows and states do not keep."""
    layers = transformers.DynamicCache(config=model.config).layers
    if any(type(layer) is not transformers.DynamicLayer for layer in layers):
        raise gpucache.InvalidArgument(
            f"the demo needs full attention in every layer, and {plan.model} has other layers; "
            "give another --model"
        )


def _warm_up(plan: ModelPlan, client: gpucache.Client, prefixes: PrefixCache) -> None:
    """Runs one miss and one hit on another prompt, so that no timed run pays for a first use."""
    # A GPU picks kernels and grows its allocator for each new length; a CPU does neither.
    tokens = plan.prompt[::-1][: None if plan.device == "cuda" else _CPU_WARM_UP_TOKENS]
    prompt, salt = torch.tensor([tokens], device=plan.device), os.urandom(16)
    for _ in ("miss", "hit"):
        prefixes.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            salt=salt,
            **{**_GREEDY, "max_new_tokens": 1},
        )
    client.cache(prefixes.contract).invalidate(prefixes.contract.keys(tokens, salt))


def _timed_run(plan: ModelPlan, model: Any, prefixes: PrefixCache) -> tuple[Outcome, Any]:
    prompt = torch.tensor([plan.prompt], device=model.device)
    mask, kv = torch.ones_like(prompt), transformers.DynamicCache(config=model.config)
    restored_before, token_times = prefixes.restored_tokens, []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores.argmax().item()  # Reading a value waits for the GPU.
        token_times.append(time.perf_counter())
        return scores

    start = time.perf_counter()
    output = prefixes.generate(
        prompt,
        attention_mask=mask,
        past_key_values=kv,
        logits_processor=transformers.LogitsProcessorList([note_time]),
        **_GREEDY,
    )
    outcome = Outcome(
        pid=os.getpid(),
        first_token_s=token_times[0] - start,
        restored_tokens=prefixes.restored_tokens - restored_before,
        prefix_digest=_digest(kv, plan.prefix_tokens),
        tokens=output[0, len(plan.prompt) :].tolist(),
        text=None,
    )
    return outcome, kv


def _digest(kv: Any, tokens: int) -> str:
    digest = xxhash.xxh3_128()
    for layer in kv.layers:
        for tensor in (layer.keys, layer.values):
            digest.update(tensor[:, :, :tokens].contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def _silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
