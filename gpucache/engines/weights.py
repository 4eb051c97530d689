"""Names weights by their content. It needs only torch, and runs on the caller's thread.

Every byte is read where it lies. The device reduces each 32 KiB to two sums, and SHA-256 covers the
sums, so a GPU's weights never cross PCIe and every device gives the same name.

Each sum multiplies the row's 64-bit words by fixed, odd, pseudo-random numbers. A change within one
word always shows. The change that is likeliest to go unnoticed touches only the top bit of 32-bit
halves in a single row, and does so once in 2**32. This guards against accident, not against design.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator

import torch

_ROW_WORDS = 4096
_ROW_BYTES = 8 * _ROW_WORDS
# A piece and its products fit a core's cache. On a GPU, launches must not outlast their kernels.
_CPU_PIECE_BYTES, _GPU_PIECE_BYTES = 1 << 20, 32 << 20


def name_weights(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Returns 32 hex digits that cover each tensor's name, dtype, shape and bytes.

    The order of the tensors does not matter. Raises ValueError for a tensor that has no content.
    """
    digest = hashlib.sha256()
    sums: dict[torch.device, list[torch.Tensor]] = {}
    labelled = []
    for name, tensor in sorted(_plain_tensors(tensors), key=lambda item: item[0]):
        # Reading in the order of memory needs no copy of a transposed tensor.
        axes = [*range(tensor.ndim)]
        if not tensor.is_contiguous():
            axes.sort(key=tensor.stride().__getitem__, reverse=True)
        data = tensor.permute(axes).contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        sums.setdefault(data.device, []).extend(_row_sums(data))
        label = repr((name, str(tensor.dtype), tuple(tensor.shape), axes))
        labelled.append((label, data.device, -(-len(data) // _ROW_BYTES)))
    # The sums are fetched once for each device, because every fetch waits for a GPU.
    rows = {device: torch.cat(parts).cpu().numpy() for device, parts in sums.items()}
    for label, device, count in labelled:
        digest.update(label.encode() + rows[device][:count].tobytes())
        rows[device] = rows[device][count:]
    return digest.hexdigest()[:32]


def _plain_tensors(
    tensors: Iterable[tuple[str, torch.Tensor]],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Takes apart the tensor classes that wrap others, as quantisers' and sharded ones do."""
    for name, tensor in tensors:
        if flatten := getattr(tensor, "__tensor_flatten__", None):
            parts = [(f"{name}.{part}", getattr(tensor, part)) for part in flatten()[0]]
            yield from _plain_tensors(each for each in parts if isinstance(each[1], torch.Tensor))
        elif tensor.is_meta:
            raise ValueError(f"the tensor {name!r:.200} is on the meta device, and has no content")
        elif tensor.numel():
            plain = tensor.detach().as_subclass(torch.Tensor)
            yield name, plain if plain.layout is torch.strided else plain.to_dense()


def _row_sums(data: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields tensors of the shape [rows, 2]. The last row is filled up with zeros."""
    low, high = _multipliers(data.device)
    on_cpu = data.device.type == "cpu"
    piece_bytes = _CPU_PIECE_BYTES * torch.get_num_threads() if on_cpu else _GPU_PIECE_BYTES
    for piece in torch.split(data, piece_bytes):
        if len(piece) % _ROW_BYTES or piece.storage_offset() % 8 or piece.data_ptr() % 8:
            piece = torch.cat([piece, piece.new_zeros(-len(piece) % _ROW_BYTES)])
        words = piece.view(torch.int64).view(-1, _ROW_WORDS)
        # A product keeps little of a word's top bits, so the second sum moves them down.
        yield torch.stack([(words * low).sum(1), (words >> 32).mul_(high).sum(1)], 1)


@functools.cache
def _multipliers(device: torch.device) -> tuple[torch.Tensor, ...]:
    stream = hashlib.shake_128(b"gpucache weights 1").digest(2 * _ROW_BYTES)
    return (torch.frombuffer(bytearray(stream), dtype=torch.int64) | 1).to(device).chunk(2)
