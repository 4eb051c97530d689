"""Inspects a transformers model's KV, weights and adapters. The caller's thread runs it."""

import hashlib
import inspect
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub
from transformers.cache_utils import DynamicCache, DynamicLayer

from gpucache import EngineBlockContract, InvalidArgument

# Every other field is hashed, because one field too many costs a miss and one too few a wrong hit.
_HARMLESS_FIELDS = {"_name_or_path", "architectures", "eos_token_id", "use_cache"}
_SAMPLES_PER_TENSOR = 64
_PROBE_TOKENS = 2


@dataclass(frozen=True, slots=True)
class KvShape:
    """The shape, type and place of a model's KV, apart from the number of tokens."""

    heads_and_widths: tuple[tuple[tuple[int, int], ...], ...]  # for each layer, of K and of V
    dtype: torch.dtype
    device: torch.device


def cache_keyword(model: Any) -> str:
    """What this version of transformers calls the cache argument."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"


def check_model(model: Any) -> None:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
        raise InvalidArgument(f"expected a model that can generate, not {type(model).__name__}")
    if reason := _why_unsupported(model):
        raise InvalidArgument(
            f"cannot restore the KV of {type(model).__name__}: {reason}; use its own generate"
        )


def _why_unsupported(model: Any) -> str | None:
    config = model.config
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if config.get_text_config(decoder=True) is not config:
        return "it is a multimodal model"
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        return "it keeps a recurrent state (as Mamba does) or a cache class of its own"
    # GPT-NeoX is causal although `is_decoder` is false, so that field counts only in models like
    # BERT, which can be encoders or decoders and have `add_cross_attention`.
    encodes = hasattr(config, "add_cross_attention") and not getattr(config, "is_decoder", True)
    if encodes or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if other := {type(layer) for layer in DynamicCache(config=config).layers} - {DynamicLayer}:
        names = ", ".join(sorted(kind.__name__ for kind in other))
        return f"its cache has {names}, and only full attention keeps every token's KV"
    for module in model.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            return f"under {rope} RoPE, a token's KV depends on the length of the whole sequence"
    devices = sorted({str(weight.device) for weight in model.parameters()})
    if len(devices) != 1 or model.device.type not in ("cpu", "cuda"):
        return f"its weights are on {' and '.join(devices)}, not on the CPU or one NVIDIA GPU"
    return None


def probe(model: Any) -> KvShape:
    """Measures the KV of two tokens, because configs state a head's width in too many ways."""
    kv = DynamicCache(config=model.config)
    tokens = torch.zeros((1, _PROBE_TOKENS), dtype=torch.long, device=model.device)
    with torch.no_grad():
        model(input_ids=tokens, use_cache=True, **{cache_keyword(model): kv})
    layers = [(layer.keys, layer.values) for layer in kv.layers]
    tensors = [tensor for layer in layers for tensor in layer]
    if not tensors or not all(
        tensor is not None
        and tensor.ndim == 4
        and tensor.shape[::2] == (1, _PROBE_TOKENS)
        and tensor.dtype == tensors[0].dtype
        for tensor in tensors
    ):
        raise InvalidArgument(
            f"cannot restore the KV of {type(model).__name__}: it does not keep one K and one V "
            "of one dtype for each token in each layer; use its own generate"
        )
    shapes = tuple(tuple((each.shape[1], each.shape[3]) for each in layer) for layer in layers)
    return KvShape(shapes, tensors[0].dtype, tensors[0].device)


def contract_of(
    model: Any, shape: KvShape, revision: str | None, block_tokens: int, namespace: str
) -> EngineBlockContract:
    config = {k: v for k, v in model.config.to_dict().items() if k not in _HARMLESS_FIELDS}
    layers = shape.heads_and_widths
    heads, width = first = layers[0][0]
    layer_bytes = None
    if any(layer != (first, first) for layer in layers):
        item_bytes = block_tokens * shape.dtype.itemsize
        layer_bytes = [item_bytes * sum(h * w for h, w in layer) for layer in layers]
    return EngineBlockContract(
        model=model.config.name_or_path or model.config.model_type,
        revision=_hub_commit(model.config) if revision is None else revision,
        dtype=str(shape.dtype),
        layers=len(layers),
        kv_heads=heads,
        head_dim=width,
        block_tokens=block_tokens,
        layer_bytes=layer_bytes,
        namespace=namespace,
        extra={
            "engine": f"transformers {transformers.__version__}",
            "config": hashlib.sha256(
                json.dumps(config, sort_keys=True, default=str).encode()
            ).hexdigest(),
            "weights_sample": _sample_digest(model.parameters()),
        },
    )


def _hub_commit(config: Any) -> str:
    name = config.name_or_path
    if name and not os.path.exists(name):
        if commit := getattr(config, "_commit_hash", None):
            return str(commit)
        # Newer versions do not record the commit, but it is certain if only one was downloaded.
        repository = Path(hub.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        if len(snapshots := list(repository.glob("snapshots/*"))) == 1:
            return snapshots[0].name
    raise InvalidArgument(
        f"cannot tell which weights {name or config.model_type!r} has; pass revision=, "
        "and a new one whenever the weights change"
    )


def weights_stamp(model: Any) -> tuple[str, list[tuple[int, int]]]:
    """A value that changes when the weights are moved, cast, trained, merged or loaded anew."""
    weights = list(model.parameters())
    # A tensor's version misses writes through `.data`, as in a merge, so a sample is hashed too.
    versions = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights]
    return _sample_digest(weights), versions


def _sample_digest(weights: Iterable[torch.Tensor]) -> str:
    """Tells apart weights that wrongly share a revision, as after fine-tuning or a merge."""
    samples = defaultdict(list)
    for weight in weights:
        # A quantiser's own tensor class may not allow slicing; the config's hash covers it.
        if type(data := weight.data) is torch.Tensor:
            # An odd step keeps the samples from all falling in one column.
            step = data.numel() // _SAMPLES_PER_TENSOR | 1
            samples[data.dtype, data.device].append(data.flatten()[::step])
    digest = hashlib.sha256()
    for alike in samples.values():
        digest.update(torch.cat(alike).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def active_adapters(model: Any) -> list[str]:
    """The PEFT adapters that take part in a forward pass."""
    names: set[str] = set()
    for module in model.modules():
        if hasattr(type(module), "adapter_layer_names"):
            names.update(getattr(module, "merged_adapters", ()))
            if not module.disable_adapters:
                names.update(module.active_adapters)
    return sorted(names)
