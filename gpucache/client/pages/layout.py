"""Works out from shapes and strides how an engine's tensors make up blocks. Any thread may call.

A block is its layers in order. A layer is the block's pages in order. A page is its tensors in
order, each with the page axis fixed, in row-major order: `tensor.select(axis, page).contiguous()`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpucache.client.pages import abi
from gpucache.client.pages.tensors import Tensor, describe
from gpucache.contract import ITEM_BYTES, EngineBlockContract, layer_sizes, listed
from gpucache.errors import InvalidArgument

MAX_PAGES_PER_BLOCK = 1024
MAX_RUNS_PER_BLOCK = 1 << 20


@dataclass(frozen=True, slots=True)
class Part:
    """One tensor's share of a page, as runs of contiguous bytes."""

    layer: int
    block_offset: int  # The share of the block's first page begins here in the block.
    block_stride: int  # The share of the block's next page begins this much later.
    address: int
    page_stride: int
    shape: tuple[int, ...]  # This and `strides` describe how the runs lie in the tensor.
    strides: tuple[int, ...]
    run_bytes: int


@dataclass(frozen=True, slots=True)
class Layout:
    """Where each byte of a block lies in the engine's tensors."""

    parts: tuple[Part, ...]
    layers: int
    block_bytes: int
    page_count: int
    pages_per_block: int
    gpu: int | None
    owners: list[object]  # These keep the memory alive until the list is cleared.

    @classmethod
    def of(cls, contract: EngineBlockContract, kv_tensors: Any, page_axis: int | None) -> "Layout":
        layers = _layers(contract, kv_tensors)
        parts: list[Part] = []
        offset, pagings = 0, set()
        for layer, (tensors, size) in enumerate(zip(layers, layer_sizes(contract), strict=True)):
            axis = _page_axis(contract, layer, tensors, size, page_axis)
            page_bytes = sum(tensor.size_bytes // tensor.shape[axis] for tensor in tensors)
            pagings.add((tensors[0].shape[axis], size // page_bytes))
            inner = offset
            for tensor in tensors:
                paging = (tensor.address, tensor.strides[axis], *_runs(tensor, axis))
                parts.append(Part(layer, inner, page_bytes, *paging))
                inner += tensor.size_bytes // tensor.shape[axis]
            offset += size
        if len(pagings) > 1:
            raise InvalidArgument(
                f"the layers differ in (pages, pages a block): {sorted(pagings)}; "
                "use a contract for each group of like layers"
            )
        page_count, pages_per_block = pagings.pop()
        runs = pages_per_block * sum(math.prod(part.shape) for part in parts)
        if pages_per_block > MAX_PAGES_PER_BLOCK or runs > MAX_RUNS_PER_BLOCK:
            raise InvalidArgument(
                f"a block lies in {pages_per_block} pages and {runs} runs, over the limits "
                f"of {MAX_PAGES_PER_BLOCK} and {MAX_RUNS_PER_BLOCK}; permute the tensors to the "
                "order that they have in memory"
            )
        owners = [tensor.owner for tensors in layers for tensor in tensors]
        gpu = layers[0][0].gpu
        return cls(tuple(parts), len(layers), offset, page_count, pages_per_block, gpu, owners)


def _layers(contract: EngineBlockContract, kv_tensors: Any) -> list[list[Tensor]]:
    given = listed(
        "kv_tensors", kv_tensors.values() if isinstance(kv_tensors, Mapping) else kv_tensors
    )
    _require_match(contract, {"layers": len(given)}, "the tensors")
    layers = []
    for index, layer in enumerate(given):
        values = layer if isinstance(layer, list | tuple) and layer else [layer]
        layers.append([describe(value, f"layer {index}") for value in values])
        for tensor in layers[-1]:
            if problem := _problem(tensor, layers[0][0]):
                raise InvalidArgument(f"layer {index} {problem}")
            if contract.layer_bytes is None and tensor.float_type:
                _require_match(contract, {"dtype": tensor.float_type}, f"layer {index}")
    return layers


def _require_match(contract: EngineBlockContract, found: Mapping[str, Any], where: str) -> None:
    if wrong := abi.differences(contract, found):
        raise InvalidArgument(
            f"{abi.explain(wrong, 'the contract', where)}; correct the contract, "
            "or give layer_bytes or page_axis for pages of another form"
        )


def _problem(tensor: Tensor, first: Tensor) -> str | None:
    if tensor.gpu != first.gpu:
        return "is not on layer 0's device; use a contract for each device"
    if not tensor.writable:
        return "is read-only"
    if not tensor.shape or not tensor.size_bytes:
        return f"has no pages: its shape is {tensor.shape}"
    extent_bytes = tensor.item_bytes
    for stride, count in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if count > 1 and stride < extent_bytes:
            return "overlaps itself, as a broadcast view does"
        extent_bytes += stride * (count - 1)
    return None


def _page_axis(
    contract: EngineBlockContract, layer: int, tensors: list[Tensor], size: int, named: int | None
) -> int:
    """Return the axis that counts pages: the named one, or the only one that fits the contract."""
    shape, total = tensors[0].shape, sum(tensor.size_bytes for tensor in tensors)

    def pages_per_block(axis: int) -> int:
        """Return 0 if `axis` cannot count pages."""
        if any(axis >= len(each.shape) or each.shape[axis] != shape[axis] for each in tensors):
            return 0
        count, rest = divmod(size, total // shape[axis])
        return 0 if rest else count

    if named is not None:
        if not isinstance(named, int) or not 0 <= named < len(shape):
            raise InvalidArgument(f"page_axis {named!r} is not an axis of the shape {shape}")
        axes = [named] if pages_per_block(named) else []
    else:
        # The only axis that engines put before the pages is that of K and V, or of the heads.
        outer = shape[0] in (1, 2, contract.kv_heads, 2 * contract.kv_heads) and len(shape) > 1
        candidates = [0, 1] if outer else [0]
        axes = [axis for axis in candidates if pages_per_block(axis) == 1] or [
            axis
            for axis in candidates
            if _holds_tokens(contract, shape[axis + 1 :], pages_per_block(axis))
        ]
    if not axes or (
        pages_per_block(axes[0]) == 1 and _has_other_axis_lengths(contract, tensors, axes[0])
    ):
        _require_match(
            contract, _geometry(contract, tensors), f"layer {layer}, of the shape {shape}"
        )
    if not axes:
        fields = (
            "layer_bytes" if contract.layer_bytes else "dtype, kv_heads, head_dim, block_tokens"
        )
        raise InvalidArgument(
            f"layer {layer} has the shape {shape} in {tensors[0].item_bytes}-byte items, whose "
            f"pages do not make up the contract's {size} bytes a layer; check {fields} "
            "and page_axis"
        )
    if len(axes) > 1 and shape[0] > 1:
        raise InvalidArgument(f"axis 0 or 1 of the shape {shape} could count pages; give page_axis")
    return axes[0]


def _has_other_axis_lengths(
    contract: EngineBlockContract, tensors: list[Tensor], page_axis: int
) -> bool:
    """Whether a page of the right size has an axis for each field, but with other lengths."""
    page = [count for axis, count in enumerate(tensors[0].shape) if axis != page_axis]
    if len(tensors) == 1 and page[:1] == [2]:
        del page[0]
    elif len(tensors) != 2:
        return False
    stated = [contract.block_tokens, contract.kv_heads, contract.head_dim]
    # An axis of length 1 suggests that the engine has merged two axes, which is no mistake.
    return len(page) == len(stated) and 1 not in page and sorted(page) != sorted(stated)


def _geometry(contract: EngineBlockContract, tensors: list[Tensor]) -> dict[str, int]:
    """Return the contract's fields as a usual shape shows them, for an error message.

    A usual shape ends with tokens and heads, in either order, and then a head's width.
    """
    first = tensors[0]
    has_axes = len(first.shape) == (5 if len(tensors) == 1 else 4)
    if contract.layer_bytes or first.item_bytes != ITEM_BYTES[contract.dtype] or not has_axes:
        return {}
    tokens, heads, head_dim = first.shape[-3:]
    in_order = tokens == contract.block_tokens or heads == contract.kv_heads
    if not in_order and (heads == contract.block_tokens or tokens == contract.kv_heads):
        tokens, heads = heads, tokens
    return {"kv_heads": heads, "head_dim": head_dim, "block_tokens": tokens}


def _holds_tokens(contract: EngineBlockContract, inner: tuple[int, ...], pages: int) -> bool:
    """Whether a page looks like a share of a block's tokens, rather than of its heads."""
    if not pages or contract.block_tokens % pages:
        return False
    tokens, rest = contract.block_tokens // pages, list(inner)
    if tokens in rest:
        rest.remove(tokens)
    elif tokens > 1:
        return False
    others = [2, contract.kv_heads, contract.head_dim, 2 * contract.head_dim]
    return rest.count(contract.block_tokens) <= others.count(contract.block_tokens)


def _runs(tensor: Tensor, page_axis: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Return the shape and strides of a page's contiguous runs, and the size of one run."""
    axes = [axis for axis, count in enumerate(tensor.shape) if axis != page_axis and count > 1]
    run_bytes = tensor.item_bytes
    while axes and tensor.strides[axes[-1]] == run_bytes:
        run_bytes *= tensor.shape[axes.pop()]
    return tuple(tensor.shape[a] for a in axes), tuple(tensor.strides[a] for a in axes), run_bytes
