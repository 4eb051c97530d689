"""Views vLLM's KV tensors as pages of opaque bytes, on a worker's thread. It needs only torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpucache import InvalidArgument

_AXES = "BPHNC"  # blocks, a block's kernel pages, heads, tokens, content


@dataclass(frozen=True, slots=True)
class PageViews:
    """The layers for `register(layers, page_axis=0)`: index `i` of each is vLLM's block `i`."""

    layers: list[torch.Tensor]
    layer_bytes: list[int]
    byte_order: str


def page_views(layers: Sequence[torch.Tensor], block_states: Sequence[int]) -> PageViews:
    """Views each layer as bytes. `block_states` is a block's length on each layer's token axis.

    vLLM presents every layer as [kernel pages, heads, tokens, content] whatever its order in
    memory, and attention kernels reinterpret a page. The views therefore keep the order in memory.
    """
    views = []
    orders: dict[str, None] = {}
    for layer, states in zip(layers, block_states, strict=True):
        if not _is_paged(layer, states):
            raise InvalidArgument(
                f"vLLM's KV of the shape {tuple(getattr(layer, 'shape', ()))} is not [pages, "
                f"heads, tokens, content] with {states} tokens a block; use another "
                "--attention-backend, or run without gpucache"
            )
        view = torch.unflatten(layer.view(torch.uint8), 0, (-1, states // layer.shape[2]))
        inner = sorted(range(1, view.ndim), key=view.stride, reverse=True)
        views.append(view.permute(0, *inner))
        # An axis of length one does not affect the order of the bytes, so it is left out.
        orders[" ".join(f"{_AXES[a]}{view.shape[a]}" for a in inner if view.shape[a] > 1)] = None
    return PageViews(views, [view[0].numel() for view in views], ", ".join(orders))


def gains_by_packing(layers: Sequence[torch.Tensor]) -> bool:
    """Other types do not fit the packed form, and a CPU packs more slowly than it copies."""
    return all(layer.is_cuda and layer.dtype is torch.bfloat16 for layer in layers)


def _is_paged(layer: object, states: int) -> bool:
    if not isinstance(layer, torch.Tensor) or layer.ndim != 4 or layer.stride(3) != 1:
        return False
    pages, rest = divmod(states, layer.shape[2])
    return not rest and layer.shape[0] % pages == 0
