"""Names the weights that one of vLLM's workers holds. The model runner's thread runs it."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_dp_group
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.parameter import SharedWeightParameter

from gpucache.engines.vllm.identity.files import checkpoint_stamp
from gpucache.engines.weights import name_weights

Tensors = Iterator[tuple[str, torch.Tensor]]
_PROBE_ROWS = 256
# A packed weight cannot be written to, so its name holds for as long as its function lives.
_packed_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class RankWeights:
    """What a worker can say of the weights that decide its engine's KV."""

    name: str  # of those that it can read at any time
    why_partial: str | None = None  # why those are not all
    rest: str | None = None  # identifies the others as they were loaded; known only at the start
    own_experts: str = ""  # It differs between data-parallel engines, so it only shows a change.

    @property
    def readable(self) -> tuple[str, str]:
        return self.name, self.own_experts


def weights_of(worker: Any, *, at_start: bool) -> RankWeights:
    """Raises ValueError in the middle of an update that has taken tensors away."""
    config, parallel = worker.vllm_config, worker.vllm_config.parallel_config
    modules = [*worker.get_model().named_modules()]
    if (draft := worker.get_draft_model()) is not None:
        modules += draft.named_modules(prefix="draft")
    if unreadable := _why_unreadable(config, modules):
        name = "" if _is_prefetched(config) else _name(modules)
        stamp = checkpoint_stamp(config) if at_start else None
        # Data-parallel engines hold different experts, and must still agree on the name.
        if parallel.data_parallel_size > 1:
            return RankWeights("", unreadable, stamp, name)
        return RankWeights(name, unreadable, stamp)
    experts = [each for each in modules if isinstance(each[1], RoutedExperts)]
    if not experts or not (parallel.enable_eplb or parallel.data_parallel_size > 1):
        return RankWeights(_name(modules))
    name = own_experts = ""
    try:
        name = _name([each for each in modules if not isinstance(each[1], RoutedExperts)])
        own_experts = _name(experts) if at_start or not parallel.enable_eplb else ""
    finally:  # The other engines wait for this one, even if it has failed.
        rest = _all_experts(parallel, own_experts) if at_start else None
    why = "vLLM moves experts, or keeps them in other data-parallel engines"
    return RankWeights(name, why, rest, "" if parallel.enable_eplb else own_experts)


def _all_experts(parallel: Any, own_name: str) -> str | None:
    """Data-parallel engines start together. Later, a collective call could wait for ever."""
    names = [own_name] * parallel.data_parallel_size
    if len(names) > 1:
        torch.distributed.all_gather_object(names, own_name, get_dp_group().cpu_group)
    return " ".join(names) if all(names) else None


def _why_unreadable(config: Any, modules: list[tuple[str, Any]]) -> str | None:
    if _is_prefetched(config):
        return "vLLM keeps layers off the GPU between their turns"
    if config.parallel_config.enable_elastic_ep:
        return "experts lie in other engines, which come and go"
    if config.model_config.is_moe:
        if "mega" in config.kernel_config.moe_backend:
            return "a MegaMoE kernel keeps its experts to itself"
        has_usual_experts = any(isinstance(module, RoutedExperts) for _, module in modules)
        if config.parallel_config.data_parallel_size > 1 and not has_usual_experts:
            return "experts of the model's own kind lie in other data-parallel engines"
    for name, module in modules:
        if isinstance(module, LinearBase | RoutedExperts) and not _is_packed(module):
            # Scales and biases are far smaller than the matrix, even at one bit for each weight.
            size_bytes = sum(each.nbytes for _, each in _tensors(module.named_modules()))
            if 8 * size_bytes < _least_weights(module):
                return f"the kernel of {name} keeps its weights to itself"
    return None


def _is_prefetched(config: Any) -> bool:
    return bool(config.offload_config.prefetch.offload_group_size)


def _least_weights(module: Any) -> int:
    if isinstance(module, LinearBase):
        return int(module.input_size * module.output_size // module.tp_size)
    shape = module.moe_config
    matrix = shape.hidden_dim * shape.intermediate_size_per_partition
    return int(2 * shape.num_local_experts * matrix)


def _name(modules: list[tuple[str, Any]]) -> str:
    packed = [_packed_name(module) for _, module in modules if _is_packed(module)]
    return hashlib.sha256("".join([name_weights(_tensors(modules)), *packed]).encode()).hexdigest()


def _tensors(modules: Iterable[tuple[str, Any]]) -> Tensors:
    """What a checkpoint would hold. Other buffers are scratch, or follow from the config."""
    seen = set()
    for path, module in modules:
        tensors = module._parameters | module._buffers
        # A layer that fuses two others has a plain tensor, of which their parameters are views.
        if isinstance(fused := vars(module).get("weight"), torch.Tensor):
            tensors["weight"] = fused
        for name, tensor in tensors.items():
            if tensor is None or name in module._non_persistent_buffers_set or id(tensor) in seen:
                continue
            seen.add(id(tensor))
            # With LoRA enabled, vLLM wraps each layer that an adapter could change.
            label = f"{path.replace('.base_layer', '')}.{name}"
            if isinstance(tensor, SharedWeightParameter):
                yield from ((f"{label}.{n}", part) for n, part in tensor.partitions.items())
            else:
                yield label, tensor


def _is_packed(module: Any) -> bool:
    """Whether vLLM gave the layer's weight to a CPU kernel, and kept only a function."""
    return "cpu_linear" in vars(module) and not module.weight.numel()


def _packed_name(module: Any) -> str:
    """Reads the weight back exactly, as its product with the identity matrix."""
    if (multiply := module.cpu_linear) not in _packed_names:
        width = getattr(module, "input_size_per_partition", module.input_size)
        names = []
        for first in range(0, width, _PROBE_ROWS):
            rows = torch.arange(first, min(first + _PROBE_ROWS, width))
            identity = torch.nn.functional.one_hot(rows, width).to(module.weight.dtype)
            names.append(name_weights([("", multiply(identity, module.weight, None))]))
        _packed_names[multiply] = "".join(names)
    return _packed_names[multiply]
