"""Names a model's weights and PEFT adapters, and notices changes. The caller's thread runs it."""

import hashlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import Any

import torch

from gpucache.engines.transformers.identity import digest_of
from gpucache.engines.transformers.model import is_multimodal, refusal, unwrapped, unwrapped_path
from gpucache.engines.weights import name_weights

_SAMPLES_PER_TENSOR = 64
_PLAIN = (torch.nn.Parameter, torch.Tensor)
_HARMLESS_PEFT_FIELDS = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "init_lora_weights",
    "lora_dropout",
    "peft_version",
    "revision",
    "target_modules",
    "task_type",
}

Named = list[tuple[str, torch.Tensor]]


class Weights:
    """The tensors that a model has at one moment: its own, and those of the adapters in use.

    The caller's thread makes one for each call, which reads no tensor's content. It changes nothing
    in the model, and is dropped after the call so that it keeps no old tensor alive.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._peft_layers = _peft_layer_classes()
        self._own: Named = []
        self._adapted: Named = []
        self._adapter_paths: list[str] = []
        self._layer_settings: list[object] = []
        self._merged: list[tuple[str, str]] = []
        self._peft_configs: list[dict[str, Any]] = []
        self.adapters: list[str] = []
        self.why_uncached: str | None = None
        self._walk(unwrapped(model), "", self._own)
        self._own_parts, self._adapted_parts = _parts(self._own), _parts(self._adapted)
        self._configs = [
            vars(each[name])
            for name in self.adapters
            for each in self._peft_configs
            if name in each
        ]
        if any(each.get("alora_invocation_tokens") for each in self._configs):
            self.why_uncached = "an adapter that later tokens switch on"

    def stamp(self) -> object:
        """Changes when the model's own weights are moved, cast, trained, merged or loaded anew.

        A tensor's version misses writes through `.data`, so a sample of its values is hashed too.
        Such a write to only a few values can go unnoticed.
        """
        return self._merged, _stamp(self._own_parts)

    def adapter_stamp(self) -> object:
        return self._layer_settings, repr(self._configs), _stamp(self._adapted_parts)

    def name(self) -> str:
        """Covers every byte of the parameters, the buffers and whatever else the model saves."""
        known, skipped = {id(each) for _, each in self._own}, tuple(self._adapter_paths)
        # Some quantisers keep their scales outside the parameters, and add them to the state dict.
        saved = unwrapped(self._model).state_dict(keep_vars=True).items()
        rest = [(k, v) for k, v in saved if id(v) not in known and not k.startswith(skipped)]
        return self._name([*filterfalse(self._is_media_rope, self._own), *rest])

    def adapter_name(self) -> str:
        """Covers the adapters' tensors and settings, and not what the caller has called them."""
        configs = [
            {k: v for k, v in each.items() if v and k not in _HARMLESS_PEFT_FIELDS}
            for each in self._configs
        ]
        return digest_of([self._name(self._adapted), self._layer_settings, configs])

    def _is_media_rope(self, named: tuple[str, torch.Tensor]) -> bool:
        """Text never uses an encoder's rotary tables, and their form changes between versions."""
        name, tensor = named
        if not (name.endswith("inv_freq") and is_multimodal(self._model)):
            return False
        return all(each is not tensor for each in unwrapped(self._model).get_decoder().buffers())

    def _name(self, values: Iterable[tuple[str, Any]]) -> str:
        renamed = ((unwrapped_path(name), value) for name, value in values)
        try:
            return name_weights(each for item in renamed for each in _as_tensors(*item))
        except ValueError as error:
            raise refusal(self._model, str(error)) from None

    def _walk(self, module: Any, path: str, into: Named) -> None:
        for tensors in (module._parameters, module._buffers):
            if tensors:
                into += [(path + k, v) for k, v in tensors.items() if v is not None]
        if module.training and _heeds_training_mode(module):
            self.why_uncached = "a layer in training mode; call model.eval()"
        # PEFT leaves its configs on the module that it adapts, which may be a part of the model.
        if configs := vars(module).get("peft_config"):
            self._peft_configs.append(configs)
        is_peft = isinstance(module, self._peft_layers)
        containers = self._note_adapters(module, path) if is_peft else ()
        for name, child in module._modules.items():
            if child is not None and name not in containers:
                self._walk(child, f"{path}{name}.", into)

    def _note_adapters(self, layer: Any, path: str) -> list[str]:
        """Returns the layer's children that have an entry for each adapter."""
        merged = list(getattr(layer, "merged_adapters", ()))
        if merged and layer.disable_adapters:
            self.why_uncached = "a merged adapter that is disabled, which the call will unmerge"
        self._merged += [(path, name) for name in merged]
        names = {*layer.adapter_layer_names, *layer.other_param_names}
        containers = sorted(names & layer._modules.keys())
        self._adapter_paths += [f"{path}{each}." for each in containers]
        active = [] if layer.disable_adapters else layer.active_adapters
        for name in dict.fromkeys([*merged, *active]):
            entries = {c: layer._modules[c][name] for c in containers if name in layer._modules[c]}
            if not entries:
                continue
            if name not in self.adapters:
                self.adapters.append(name)
            index = self.adapters.index(name)
            for container, entry in entries.items():
                if isinstance(entry, torch.Tensor):
                    self._adapted.append((f"{path}{container}.{index}", entry))
                elif entry is not None:
                    self._walk(entry, f"{path}{container}.{index}.", self._adapted)
            settings = {
                field: by_name[name]
                for field, by_name in vars(layer).items()
                if type(by_name) is dict and isinstance(by_name.get(name), int | float | str)
            }
            self._layer_settings.append((path, index, name in merged, settings))
        return containers


def _peft_layer_classes() -> tuple[type, ...]:
    """PEFT is optional and slow to import. A model can have its layers only once it is imported."""
    if "peft" not in sys.modules:
        return ()
    return (
        importlib.import_module("peft.tuners.tuners_utils").BaseTunerLayer,
        importlib.import_module("peft.utils.other").AuxiliaryTrainingWrapper,
    )


def _heeds_training_mode(module: Any) -> bool:
    """A new adapter or embedding starts in that mode, where it differs only if it has dropout."""
    if type(module).__module__.startswith("transformers"):
        return True
    fields = [v for k, v in vars(module).items() if k == "p" or "dropout" in k]
    rates = (e for each in fields for e in (each.values() if isinstance(each, dict) else [each]))
    return any(isinstance(each, int | float) and each > 0 for each in rates)


def _as_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value.dequantize() if value.is_quantized else value
    elif isinstance(value, tuple | list | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _as_tensors(f"{name}.{key}", each)
    elif isinstance(value, int | float | str | bytes | torch.dtype | None):
        yield name, torch.tensor(list(repr(value).encode()), dtype=torch.uint8)
    else:
        raise ValueError(f"its state dict has {name} as a {type(value).__name__}, not a tensor")


def _parts(tensors: Named) -> Named:
    """The tensors that hold the bytes. A quantiser's class may wrap several."""
    parts: Named = []
    for name, tensor in tensors:
        if type(tensor) in _PLAIN or not hasattr(tensor, "__tensor_flatten__"):
            parts.append((name, tensor))
        else:
            inner = (getattr(tensor, each) for each in tensor.__tensor_flatten__()[0])
            parts += _parts([(name, each) for each in inner if isinstance(each, torch.Tensor)])
    return parts


@torch.no_grad()
def _stamp(parts: Named) -> object:
    samples = defaultdict(list)
    for _, part in parts:
        data = part if type(part) in _PLAIN else part.data
        if type(data) in _PLAIN and not (data.is_meta or data.is_quantized):
            samples[data.dtype, data.device].append(_sample(data))
    digest = hashlib.sha256()
    for alike in samples.values():
        digest.update(torch.cat(alike).view(torch.uint8).cpu().numpy().data)
    addresses = [(name, each.data_ptr()) for name, each in parts]
    versions = [0 if each.is_inference() else each._version for _, each in parts]
    return addresses, versions, digest.digest()


def _sample(data: torch.Tensor) -> torch.Tensor:
    if not data.is_contiguous():
        # In the order of memory, a transposed tensor is flattened with no copy.
        data = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True)).contiguous()
    # An odd step keeps the samples from all falling in one column.
    step = (count := data.numel()) // _SAMPLES_PER_TENSOR | 1
    return data.as_strided((count // step,), (step,))
