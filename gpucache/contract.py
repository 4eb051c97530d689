"""What decides a block's bytes besides its tokens, and the keys that name blocks. Any thread."""

import contextlib
import hashlib
import json
import operator
import struct
from array import ArrayType
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache.errors import InvalidArgument

KEY_BYTES = 32
ROUTE_BYTES = 8
MAX_BLOCK_BYTES = 1 << 30
MAX_CONTRACT_BYTES = 16 << 10
_MAX_LAYERS = 1024
_MAX_COUNT = 1 << 20
_MAX_TEXT_CHARS = 1024
# `keys` refuses this token id, so a media item's record cannot be mistaken for tokens.
_MEDIA_MARK = -(1 << 63)

ITEM_BYTES = {
    **dict.fromkeys(["float64", "int64", "uint64"], 8),
    **dict.fromkeys(["float32", "int32", "uint32"], 4),
    **dict.fromkeys(["float16", "bfloat16", "int16", "uint16"], 2),
    **dict.fromkeys(["int8", "uint8", "fp8", "fp8_e4m3", "fp8_e5m2"], 1),
    **{f"float8_{kind}": 1 for kind in ["e4m3", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"]},
}
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineBlockContract:
    """Everything besides tokens that decides a block's bytes. Only equal contracts share blocks.

    `layers` and `kv_heads` are this rank's. `layer_bytes` gives each layer's bytes in a block where
    the usual formula does not hold. `extra` adds identity: engine, byte order, quantisation.

    A contract is checked when it is made and never changes, so any thread may use it.
    """

    model: str
    revision: str
    dtype: str
    layers: int
    kv_heads: int
    head_dim: int
    block_tokens: int
    layer_bytes: Sequence[int] | None = None
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    namespace: str = "default"
    extra: Mapping[str, str | int | bool] = field(default_factory=dict, compare=False)
    block_bytes: int = field(init=False, repr=False, compare=False)
    _encoded: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        def assign(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("model", "revision", "namespace"):
            _check_text(name, getattr(self, name))
        assign("dtype", _dtype_name(self.dtype))
        assign("layers", _bounded("layers", self.layers, 1, _MAX_LAYERS))
        for name in ("kv_heads", "head_dim", "block_tokens", "tp_size", "pp_size", "cp_size"):
            assign(name, _bounded(name, getattr(self, name), 1, _MAX_COUNT))
        for kind in ("tp", "pp", "cp"):
            name, size = f"{kind}_rank", getattr(self, f"{kind}_size")
            label = f"{name} (with {kind}_size={size})"
            assign(name, _bounded(label, getattr(self, name), 0, size - 1))
        assign("layer_bytes", self._checked_layer_bytes())
        assign("extra", _checked_extra(self.extra))
        assign("block_bytes", _bounded("block_bytes", sum(layer_sizes(self)), 1, MAX_BLOCK_BYTES))
        assign("_encoded", _canonical(describe(self)))
        if len(self._encoded) > MAX_CONTRACT_BYTES:
            raise InvalidArgument(f"the contract is over {MAX_CONTRACT_BYTES} bytes; shorten extra")

    def _checked_layer_bytes(self) -> tuple[int, ...] | None:
        if self.layer_bytes is None:
            if self.dtype not in ITEM_BYTES:
                raise InvalidArgument(
                    f"dtype {self.dtype!r} has no known size; give layer_bytes, "
                    f"or use one of {', '.join(sorted(ITEM_BYTES))}"
                )
            return None
        sizes = listed("layer_bytes", self.layer_bytes)
        if len(sizes) != self.layers:
            raise InvalidArgument(f"layer_bytes has {len(sizes)} sizes for {self.layers} layers")
        return tuple(_bounded("each of layer_bytes", size, 1, MAX_BLOCK_BYTES) for size in sizes)

    def keys(
        self,
        token_ids: Any,
        salt: bytes | str = b"",
        *,
        adapter: bytes | str | None = None,
        media: Iterable[tuple[int, int, bytes | str]] = (),
    ) -> list[bytes]:
        """Returns a key for each whole block of `token_ids`: a list, an array or a tensor.

        `adapter` names the adapter's weights. `media` holds `(first token, token count, content
        hash)` for each image or clip; it changes the keys from the block of its first token on.
        """
        tokens = integers("token_ids", token_ids)
        if (tokens == _MEDIA_MARK).any():
            raise InvalidArgument(f"token id {_MEDIA_MARK} is reserved")
        marks = self._media_marks(media)
        running = self._seeded(b"tokens", _as_bytes("salt", salt), _as_bytes("adapter", adapter))
        whole = tokens[: len(tokens) - len(tokens) % self.block_tokens].astype("<i8", copy=False)
        blocks = whole.view(f"V{8 * self.block_tokens}").tolist()
        for index in marks.keys() & range(len(blocks)) if marks else ():
            blocks[index] = marks[index] + blocks[index]
        update, digest, digests = running.update, running.digest, []
        for block in blocks:
            update(block)
            digests.append(digest())
        return _routed(digests)

    def keys_from_hashes(
        self, hashes: Iterable[bytes | str | int], *, after: Sequence[bytes] = ()
    ) -> list[bytes]:
        """Returns keys for an engine's own chained block hashes.

        The hashes begin at the chain's first block, or else `after` holds all the keys before them.
        The time taken does not grow with `after`.
        """
        if not isinstance(after, Sequence) or isinstance(after, bytes | str):
            raise InvalidArgument(f"after must be a list of keys, not {type(after).__name__}")
        seeded = self._seeded(b"hashes")
        digests = []
        for value in listed("hashes", hashes):
            block = seeded.copy()
            if type(value) is bytes and value:  # Engines' hashes skip the slower checks.
                block.update(b"b" + value)
            elif isinstance(value, int | np.integer):
                block.update(b"i%d" % value)
            elif data := _as_bytes("a block hash", value):
                block.update(b"b" + data)
            else:
                raise InvalidArgument("a block hash must not be empty")
            digests.append(block.digest())
        return _routed(digests, after)

    def _seeded(self, *parts: bytes) -> "hashlib._Hash":
        # The seed holds only what all of an engine's ranks agree on, so that their keys are equal.
        # The server keeps blocks apart by the whole contract.
        shared = (self.model, self.revision, self.dtype, str(self.block_tokens), self.namespace)
        seed = (b"gpucache keys 1", *(text.encode() for text in shared), *parts)
        return hashlib.sha256(b"".join(map(_with_length, seed)))

    def _media_marks(self, media: Iterable[tuple[int, int, bytes | str]]) -> dict[int, bytes]:
        items = []
        for item in listed("media", media):
            if not isinstance(item, tuple | list) or len(item) != 3:
                raise InvalidArgument("each of media must be (first token, token count, hash)")
            first = _bounded("a media item's first token", item[0], 0, 1 << 40)
            count = _bounded("a media item's token count", item[1], 1, 1 << 40)
            if not (digest := _as_bytes("a media hash", item[2])):
                raise InvalidArgument("a media hash must not be empty")
            items.append((first, count, digest))
        marks: dict[int, bytes] = defaultdict(bytes)
        for first, count, digest in sorted(items):
            mark = struct.pack("<qqq", _MEDIA_MARK, first, count) + _with_length(digest)
            marks[first // self.block_tokens] += mark
        return marks


def layer_sizes(contract: EngineBlockContract) -> Sequence[int]:
    """Returns the size in bytes of each layer of one block."""
    if contract.layer_bytes is not None:
        return contract.layer_bytes
    items = 2 * contract.kv_heads * contract.head_dim * contract.block_tokens
    return [items * ITEM_BYTES[contract.dtype]] * contract.layers


def describe(contract: EngineBlockContract) -> dict[str, Any]:
    """Returns the arguments from which an equal contract can be made."""
    return {each.name: getattr(contract, each.name) for each in fields(contract) if each.init}


def encode(contract: EngineBlockContract) -> bytes:
    """Returns the contract as canonical JSON, which is its wire form and its identity."""
    return contract._encoded


def decode(encoded: bytes) -> EngineBlockContract:
    try:
        return EngineBlockContract(**json.loads(encoded))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"not a contract: {str(error)[:200]!r}") from None


def pack_keys(keys: Iterable[bytes]) -> bytes:
    """Checks the keys, and joins them into the form that they have on the wire."""
    each = listed("keys", keys)
    try:
        packed = b"".join(each)
        if len(packed) == KEY_BYTES * len(each) and set(map(len, each)) <= {KEY_BYTES}:
            return packed
    except TypeError:
        pass
    raise InvalidArgument(f"each key must be {KEY_BYTES} bytes; make keys with contract.keys()")


def select_keys(keys: bytes, which: Any) -> bytes:
    """Returns the packed keys that a NumPy index or mask selects."""
    selected: bytes = np.frombuffer(keys, f"V{KEY_BYTES}")[which].tobytes()
    return selected


def prefix_length(flags: NDArray[np.bool_]) -> int:
    """Returns how many blocks come before the first that is missing."""
    return len(flags) if flags.all() else int(flags.argmin())


def listed(name: str, values: Any) -> list[Any]:
    """Returns a caller's iterable as a list. Text and bytes are refused, though they iterate."""
    try:
        if not isinstance(values, str | bytes | bytearray):
            return list(values)
    except TypeError:
        pass
    raise InvalidArgument(f"{name} must be a list, not {type(values).__name__}")


def integers(name: str, values: Any) -> NDArray[np.int64]:
    """Copies a list, an array or a tensor on any device into a flat array."""
    if type(values) is list and values and type(values[0]) is int:
        # `array` reads a list faster than NumPy does, and three times as fast if it is unsigned.
        for kind in "Qq":
            with contextlib.suppress(TypeError, OverflowError):
                read = np.frombuffer(ArrayType(kind, values), np.int64)
                if kind == "q" or read.min() >= 0:
                    return read
    try:
        array = np.array(values.cpu().numpy() if hasattr(values, "cpu") else values)
    except (ValueError, TypeError, RuntimeError):
        raise InvalidArgument(f"{name} must be a flat sequence of integers") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidArgument(
            f"{name} must be a flat sequence of integers, not {array.dtype} of shape {array.shape}"
        )
    if array.dtype.kind == "u" and array.size and int(array.max()) >= 1 << 63:
        raise InvalidArgument(f"each of {name} must be less than 2**63")
    return array.astype(np.int64, copy=False)


def _routed(digests: list[bytes], earlier: Sequence[bytes] = ()) -> list[bytes]:
    """Gives each run of blocks (0; 1-3; 4-15; ...) the route of the run's first block.

    A route is a key's first bytes, which choose its shard. A short chain thus needs few shards,
    and a long one is still spread over several.
    """
    keys = np.frombuffer(bytearray(b"".join(digests)), np.uint8).reshape(-1, KEY_BYTES)
    first, start = 1, len(earlier)
    while first < start + len(keys):
        if first >= start:
            run = keys[first - start : 4 * first - start, :ROUTE_BYTES]
            run[1:] = run[0]
        elif 4 * first > start:
            route = np.frombuffer(pack_keys([earlier[first]]), np.uint8, ROUTE_BYTES)
            keys[: 4 * first - start, :ROUTE_BYTES] = route
        first *= 4
    return list(keys.view(f"V{KEY_BYTES}").ravel().tolist())


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _with_length(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _as_bytes(name: str, value: object) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray | memoryview | None):
        return bytes(value or b"")
    raise InvalidArgument(f"{name} must be bytes or text, not {type(value).__name__}")


def _bounded(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, int | np.integer)
        and not isinstance(value, bool)
        and least <= value <= most
    ):
        return operator.index(value)
    raise InvalidArgument(
        f"{name} must be a whole number from {least} to {most}, not {value!r:.40}"
    )


def _check_text(name: str, value: object) -> None:
    if not (isinstance(value, str) and 0 < len(value) <= _MAX_TEXT_CHARS and value.isprintable()):
        raise InvalidArgument(
            f"{name} must be 1 to {_MAX_TEXT_CHARS} printable characters, not {value!r:.40}"
        )


def _dtype_name(dtype: object) -> str:
    if type(dtype).__module__.partition(".")[0] in ("torch", "numpy"):
        dtype = str(dtype)
    _check_text("dtype", dtype)
    name = str(dtype).lower().removeprefix("torch.")
    _check_text("dtype", name)
    return _DTYPE_ALIASES.get(name, name)


def _checked_extra(extra: object) -> dict[str, str | int | bool]:
    if not isinstance(extra, Mapping):
        raise InvalidArgument(f"extra must be a dict, not {type(extra).__name__}")
    for name, value in extra.items():
        _check_text("a name in extra", name)
        if not isinstance(value, str | int):
            raise InvalidArgument(
                f"extra[{name!r}] must be text, a whole number or a bool, not {value!r:.40}"
            )
    return dict(extra)
