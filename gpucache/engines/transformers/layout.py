"""Takes a transformers cache apart, and puts one together. The caller's thread runs it.

The fields of a cache's layers differ between versions of transformers, so they are not listed
here. They are found by comparing the caches of two prompts, one twice as long as the other, and a
field that fits no rule is an error.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_PLAIN_TYPES = (type(None), int, float, str, torch.dtype, torch.device)


class Place(NamedTuple):
    """A field of one layer of a cache, or with `key` an entry of a field that is a dict."""

    layer: int
    field: str
    key: int | str | None = None

    def read(self, kv: Any) -> Any:
        value = getattr(kv.layers[self.layer], self.field)
        return value if self.key is None else value[self.key]

    def write(self, kv: Any, value: Any) -> None:
        if self.key is None:
            setattr(kv.layers[self.layer], self.field, value)
        else:
            getattr(kv.layers[self.layer], self.field)[self.key] = value


@dataclass(frozen=True, slots=True)
class Series:
    """A tensor of the shape [*outer, rows, width] that gains rows as tokens are added."""

    place: Place
    outer: tuple[int, ...]
    width: int
    dtype: torch.dtype
    tokens_per_row: int

    def shape(self, tokens: int) -> tuple[int, ...]:
        return (*self.outer, tokens // self.tokens_per_row, self.width)

    def size_bytes(self, tokens: int) -> int:
        return torch.Size(self.shape(tokens)).numel() * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class State:
    """A tensor that has one shape after any number of tokens."""

    place: Place
    shape: torch.Size
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Layout:
    """Every field of a model's cache, by how it depends on the tokens."""

    device: torch.device
    full: tuple[Series, ...]  # These keep every token.
    windows: Mapping[int, tuple[Series, ...]]  # These keep the last tokens, by how many.
    states: tuple[State, ...]
    counters: Mapping[Place, int | torch.Tensor]  # These equal the number of tokens.
    constants: Mapping[Place, Any]
    # Some layers, such as Mamba 1's, use their state for one token but forget it for several.
    resumes_by_token: bool = False

    @classmethod
    def of(cls, short: Any, long: Any, tokens: int, device: torch.device) -> "Layout":
        """Compares caches of `tokens` and twice as many. Raises ValueError for an unknown field."""
        full, states, counters, constants = [], [], {}, {}
        windows: dict[int, tuple[Series, ...]] = {}
        first, second = fields_of(short), fields_of(long)
        for place in sorted(first | second, key=lambda each: (*each[:2], str(each.key))):
            if place not in first or place not in second:
                raise _unknown(place)
            a, b, layer = first[place], second[place], short.layers[place.layer]
            if not (is_data(a) and is_data(b)):
                if _are_plain(a, b) and a == b:
                    constants[place] = a
                elif _are_plain(a, b) and (a, b) == (tokens, 2 * tokens):
                    counters[place] = a
                else:
                    raise _unknown(place)
            elif a.device != device:
                raise _unknown(place)
            elif place.field in ("keys", "values") and layer.is_sliding:
                kept = layer.sliding_window - 1
                if (a.shape[-2], b.shape[-2]) != (min(kept, tokens), min(kept, 2 * tokens)):
                    raise _unknown(place)
                windows[kept] = (*windows.get(kept, ()), _series(place, a, 1))
            elif a.ndim > 2 and b.shape == (*a.shape[:-2], 2 * a.shape[-2], a.shape[-1]):
                if tokens % a.shape[-2]:
                    raise ValueError(_UNEVEN_GROUPS)
                full.append(_series(place, a, tokens // a.shape[-2]))
            elif place.field == "compressed_states":
                raise ValueError(_UNEVEN_GROUPS)
            elif a.shape == b.shape and place.field not in ("keys", "values"):
                states.append(State(place, a.shape, a.dtype))
            else:
                raise _unknown(place)
        if not (full or windows or states):
            raise ValueError("it keeps nothing in the cache that it is given")
        return cls(device, tuple(full), windows, tuple(states), counters, constants)

    @property
    def needs_checkpoints(self) -> bool:
        return bool(self.windows or self.states)

    @property
    def series(self) -> list[Series]:
        return [*self.full, *(each for window in self.windows.values() for each in window)]

    @property
    def dtype(self) -> torch.dtype:
        """That of the first tensor. Others may differ, as states often do."""
        return self.series[0].dtype if self.series else self.states[0].dtype

    def tokens_in(self, kv: Any) -> int | None:
        """The length of a cache, or None if it has only states, which do not tell it."""
        series = self.series
        return int(kv.layers[series[0].place.layer].get_seq_length()) if series else None

    def fill(self, kv: Any, tokens: int, tensors: Mapping[Place, torch.Tensor]) -> None:
        """Makes an empty cache hold `tokens` tokens. It takes over the tensors without a copy."""
        for place, constant in self.constants.items():
            place.write(kv, constant.clone() if torch.is_tensor(constant) else constant)
        for place, like in self.counters.items():
            place.write(kv, like.new_tensor(tokens) if isinstance(like, torch.Tensor) else tokens)
        for place, tensor in tensors.items():
            place.write(kv, tensor)


_UNEVEN_GROUPS = "it compresses tokens in groups, and block_tokens is not a multiple of their size"


def fields_of(kv: Any) -> dict[Place, Any]:
    found = {}
    for index, layer in enumerate(kv.layers):
        for field, value in vars(layer).items():
            entries = value.items() if isinstance(value, dict) else [(None, value)]
            found.update({Place(index, field, key): entry for key, entry in entries})
    return found


def is_data(value: Any) -> bool:
    """Whether a field is a tensor of content. A tensor with no axes is a count or a setting."""
    # A series may have rows of width 0, as latent attention without RoPE does.
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.shape[-2:][0] > 0


def _are_plain(*values: Any) -> bool:
    return all(
        isinstance(each, _PLAIN_TYPES)
        or (isinstance(each, torch.Tensor) and not each.ndim and not each.is_floating_point())
        for each in values
    )


def _series(place: Place, tensor: torch.Tensor, tokens_per_row: int) -> Series:
    return Series(place, tuple(tensor.shape[:-2]), tensor.shape[-1], tensor.dtype, tokens_per_row)


def _unknown(place: Place) -> ValueError:
    return ValueError(f"layer {place.layer} of its cache has `{place.field}` in an unknown form")
