"""Loads the demo's models and makes their prompts, on the main thread of an engine process."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from gpucache.errors import ConfigError, Error, InvalidArgument, Unavailable
from gpucache.measuring.model_plan import NEW_TOKENS, ModelPlan

_RANDOM = "random:"
_SHAPE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_SHAPES = {
    "random:llama-3-8b": (32, 4096, 14336, 32, 8, 128256),
    "random:tiny": (4, 128, 256, 4, 2, 1024),
}
_DEFAULT_TOKENS = {"cpu": 2048, "cuda": 8000}
_CARGOES = ("salt", "timber", "wool", "copper", "apples", "rope", "tea", "slate", "barley")
_PLACES = ("north quay", "old mill", "lighthouse", "fish market", "river gate", "customs shed")


def plan(name: str, tokens: int | None) -> ModelPlan:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    if name == "random:llama-3-8b" and not on_gpu:
        raise Unavailable(f"{name} needs a GPU, and torch finds none; try random:tiny")
    config = _config(name).get_text_config(decoder=True)
    most = (getattr(config, "max_position_embeddings", None) or 1 << 20) - NEW_TOKENS
    tokens = tokens or min(_DEFAULT_TOKENS[device], most)
    if tokens > most:
        raise InvalidArgument(f"the prompt is too long for {name}; give --tokens {most} or fewer")
    if not hasattr(config, "num_attention_heads"):
        raise InvalidArgument(f"{name} has no attention, and so no KV; give another --model")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = max(width, getattr(config, "qk_head_dim", 0), getattr(config, "kv_lora_rank", 0))
    token_bytes = 2 * config.num_hidden_layers * heads * width * dtype.itemsize
    if (tokenizer := load_tokenizer(name)) is None:
        prompt = random.Random(0).choices(range(config.vocab_size), k=tokens)
    else:
        prompt = _harbour_log(tokenizer, tokens)
    return ModelPlan(
        model=name,
        device=device,
        device_name=torch.cuda.get_device_name() if on_gpu else "CPU",
        dtype=str(dtype).removeprefix("torch."),
        prompt=prompt,
        kv_bytes=token_bytes * (tokens + NEW_TOKENS),
    )


def load_model(plan: ModelPlan) -> Any:
    if plan.model not in _SHAPES:
        model = _pretrained(AutoModelForCausalLM, plan.model, dtype=getattr(torch, plan.dtype))
        return model.to(plan.device).eval()
    torch.manual_seed(0)
    with torch.device(plan.device):
        config = _config(plan.model)
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, plan.dtype)).eval()


def load_tokenizer(name: str) -> Any:
    return None if name in _SHAPES else _pretrained(AutoTokenizer, name)


def _config(name: str) -> Any:
    if not name.startswith(_RANDOM):
        return _pretrained(AutoConfig, name)
    if name not in _SHAPES:
        raise InvalidArgument(f"there is no shape {name!r:.80}; use {' or '.join(_SHAPES)}")
    return LlamaConfig(
        **dict(zip(_SHAPE_FIELDS, _SHAPES[name], strict=True)),
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        # The weights are scaled to the width, so that even the tiny model's tokens depend on KV.
        initializer_range=1.28 * _SHAPES[name][1] ** -0.5,
        bos_token_id=None,
        eos_token_id=None,
        name_or_path=name,
    )


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    """Tries the disk first, so that a slow or absent network causes no wait."""
    with contextlib.suppress(Error), _loading(name):
        return kind.from_pretrained(name, local_files_only=True, trust_remote_code=False, **options)
    with _loading(name):
        return kind.from_pretrained(name, trust_remote_code=False, **options)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - The hub and each file format have their own.
        why = str(error).strip().partition("\n")[0][:200]
        raise ConfigError(
            f"cannot load the model {name!r:.200} ({why}); give --model a Hugging Face name, "
            "a directory, or random:tiny, which needs no network"
        ) from None


def _harbour_log(tokenizer: Any, tokens: int) -> list[int]:
    """Returns a prompt of exactly `tokens` tokens: a made-up log, then a question about it."""
    text = "Here is a harbour's log.\n<LOG>\n\nIn one sentence, what is this log about?"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    rng = random.Random(0)
    log = "".join(
        f"On day {day}, a boat brought {rng.randint(2, 99)} crates of "
        f"{rng.choice(_CARGOES)} to the {rng.choice(_PLACES)}.\n"
        for day in range(1, tokens // 10 + 2)
    )
    before, _, after = text.partition("<LOG>")
    head, body, tail = (
        tokenizer.encode(part, add_special_tokens=False) for part in (before, log, after)
    )
    if not body:
        raise ConfigError(f"{tokenizer.name_or_path} has no tokenizer; give another --model")
    return [*head, *body][: max(0, tokens - len(tail))] + list(tail[-tokens:])
