"""Finds the weights that one rank holds, and names them. SGLang's scheduler thread runs it."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.runtime_context import get_exec, get_memory

from gpucache.engines.weights import name_weights

_Named = Iterator[tuple[str, torch.Tensor]]
# Outside its parameters a model keeps repacked weights, but also scratch space and tables whose
# size follows the context length. Only the attribute's name tells them apart.
_WEIGHT = re.compile(r"weight|scale|bias|zeros|precision_config|(^|_)w\d*(_|$)")
_SCRATCH = re.compile(
    r"workspace|scratch|cos_sin|(cos|sin)_cache|inv_freq|freqs_cis|_loader"
    r"|^(gate_up|down)_lora_[ab]_weights$"  # These hold whichever adapters ran last.
)
_MAX_DEPTH = 4  # A kernel's wrapper holds a storage object, which holds the tensor.
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def why_hidden(runners: Sequence[Any]) -> str | None:
    """Why `name_rank` does not cover all the weights of these model runners, if it does not."""
    moe, offload = get_exec().moe, get_exec().offload
    settings = {
        "--kt-weight-path": moe.kt_weight_path,
        "--enable-paged-experts": moe.enable_paged_experts,
        "--elastic-ep-backend": moe.elastic_ep_backend,
        "--offload-group-size": offload.offload_group_size > 0,
        "--ple-offload-embedding": offload.ple_offload_embedding,
        "--engram-config": offload.engram_config,
        "--enable-hi-engram": get_memory().enable_hi_engram,
    }
    for flag, value in settings.items():
        if value:
            return f"{flag} keeps some outside the model"
    for runner in runners:
        tensors = list(_model_tensors(runner.model))
        if not tensors:
            return "the model has no torch tensors"
        if absent := [name for name, tensor in tensors if tensor.is_meta]:
            return f"{absent[0]} is not in memory"
        for name, layer in runner.model.named_modules():
            if isinstance(layer, LinearBase | FusedMoE) and not any(
                tensor.ndim > 1 and tensor.numel() and "bias" not in part
                for part, tensor in _model_tensors(layer)
            ):
                return f"the kernel of {name} keeps them to itself"
    return None


def name_rank(runners: Sequence[Any]) -> str:
    """Names the weights, KV scales, places of experts and adapters of these model runners."""
    parts: list[object] = []
    for runner in runners:
        parts.append(name_weights(x for x in _model_tensors(runner.model) if not x[1].is_meta))
        parts += [_kv_scales(x) for x in runner.model.modules() if isinstance(x, RadixAttention)]
        if runner.lora_manager is not None:
            parts.append(sorted(_adapters(runner.lora_manager)))
    if (places := get_global_expert_location_metadata()) is not None:
        parts.append(name_weights([("places", places.physical_to_logical_map)]))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _model_tensors(model: Any) -> _Named:
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield f"{path}.{name}", parameter
        for name, buffer in module.named_buffers(recurse=False):
            is_kept = name not in module._non_persistent_buffers_set or _WEIGHT.search(name)
            if is_kept and not _SCRATCH.search(name):
                yield f"{path}.{name}", buffer
        for name, value in vars(module).items():
            if name not in _MODULE_FIELDS:
                yield from _outside(f"{path}.{name}", name, value, _MAX_DEPTH, is_weight=False)


def _outside(path: str, name: str, value: object, depth: int, *, is_weight: bool) -> _Named:
    """The weights in a plain attribute, or in the quantisation method that it holds."""
    is_weight = is_weight or bool(_WEIGHT.search(name))
    if _SCRATCH.search(name) or not (is_weight or name in ("quant_method", "scheme", "kernel")):
        return
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and not callable(value):
        for part, inner in _members(value):
            yield from _outside(f"{path}.{part}", part, inner, depth - 1, is_weight=is_weight)


def _members(value: object) -> list[tuple[str, object]]:
    if isinstance(value, list | tuple):
        return [(str(place), each) for place, each in enumerate(value)]
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [(str(name), each) for name, each in fields.items()]


def _kv_scales(layer: Any) -> list[float | None]:
    """Scales from --quantization-param-path are plain numbers. Tensors are named with the rest."""
    scales = (layer.k_scale, layer.v_scale, layer.k_scale_float, layer.v_scale_float)
    return [each if isinstance(each, int | float) else None for each in scales]


def _adapters(adapters: Any) -> Iterator[tuple[str, float, str]]:
    """The adapters whose id, which SGLang hashes into pages, says only their name and path.

    An adapter that is loaded later has a random id, so no other process asks for its pages.
    """
    for identifier, reference in adapters.lora_refs.items():
        if identifier == LoRARef.deterministic_id(reference.lora_name, reference.lora_path):
            adapter = adapters.loras[identifier]
            groups = [layer.weights for layer in adapter.layers]
            groups += [adapter.embedding_layers, adapter.added_tokens_embeddings]
            tensors = (
                (f"{place}.{name}", tensor)
                for place, group in enumerate(groups)
                for name, tensor in group.items()
            )
            yield identifier, adapter.scaling, name_weights(tensors)
