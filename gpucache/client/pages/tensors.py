"""Reads any library's tensor by DLPack or the array interfaces. Any thread may call.

DLPack is read with ctypes, because `cuda.core`'s `StridedMemoryView` cannot take its place:

- It gives an item's type as a NumPy dtype. In version 1.3.1, with our dependencies alone, that
  raises TypeError for torch's bfloat16 and FP8 tensors.
- cuda-python 12.8, 12.9.4 and 13.0.3 do not bring it, and version 1.3.1 refuses to import beside
  cuda-bindings below 12.9.8, or from 13.0 to 13.4. The engine's torch decides that version.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.cuda.device import ordinal_of
from gpucache.errors import InvalidArgument

_DL_HOST_KINDS, _DL_CUDA = (1, 3), 2  # DLPack calls these kDLCPU, kDLCUDAHost and kDLCUDA.
_DL_FLOATS = {2: "float", 4: "bfloat"}


@dataclass(frozen=True, slots=True)
class Tensor:
    """Where a tensor's items are. `gpu` is an ordinal, or None for host memory."""

    owner: object  # This keeps the memory alive.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # These count bytes, not items.
    item_bytes: int
    float_type: str | None  # Integers and 8-bit types have None: engines use them as raw bytes.
    gpu: int | None
    writable: bool = True

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def contiguous(self) -> bool:
        dense = _dense_strides(self.shape, self.item_bytes)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )


class _DLTensor(ctypes.Structure):
    """DLPack's C struct of the same name, with its nested structs written out."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_kind", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describe(value: Any, name: str) -> Tensor:
    """Read `value` by the first protocol that works. An error calls it `name`."""
    failure: Exception | None = None
    for read in (_by_array_interface, _by_dlpack, _by_cuda_array_interface):
        try:
            return read(value)
        except AttributeError:
            continue
        except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
            failure = failure or error
    why = str(failure).partition("\n")[0] if failure else "it is no tensor, array or buffer"
    raise InvalidArgument(f"{name} ({type(value).__name__}) cannot be used: {why}")


def _by_array_interface(value: Any) -> Tensor:
    return _from_interface(value, value.__array_interface__, None)


def _by_cuda_array_interface(value: Any) -> Tensor:
    interface = value.__cuda_array_interface__
    return _from_interface(value, interface, ordinal_of(interface["data"][0]))


def _from_interface(value: Any, interface: dict[str, Any], gpu: int | None) -> Tensor:
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    if dtype.hasobject:
        raise TypeError("it holds Python objects")
    address, read_only = interface["data"]
    strides = tuple(interface.get("strides") or _dense_strides(shape, dtype.itemsize))
    float_type = dtype.name if dtype.kind == "f" and dtype.itemsize > 1 else None
    return Tensor(value, address, shape, strides, dtype.itemsize, float_type, gpu, not read_only)


def _by_dlpack(value: Any) -> Tensor:
    kind = int(value.__dlpack_device__()[0])
    if kind != _DL_CUDA and kind not in _DL_HOST_KINDS:
        raise TypeError("it is neither in host memory nor on an NVIDIA GPU")
    # Stream -1 asks for no synchronisation: `load` and `save` do their own.
    capsule = value.__dlpack__(stream=-1) if kind == _DL_CUDA else value.__dlpack__()
    raw = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    item_bytes, spare_bits = divmod(raw.bits * raw.lanes, 8)
    if spare_bits:
        raise TypeError("its items are not whole bytes; view it as uint8")
    shape = tuple(raw.shape[: raw.ndim])
    strides = _dense_strides(shape, item_bytes)
    if raw.strides:
        strides = tuple(stride * item_bytes for stride in raw.strides[: raw.ndim])
    float_type = f"{_DL_FLOATS[raw.code]}{raw.bits}" if raw.code in _DL_FLOATS else None
    gpu = raw.device_id if kind == _DL_CUDA else None
    # The capsule is never consumed, so it keeps the tensor alive until it is itself collected.
    return Tensor(capsule, raw.data + raw.byte_offset, shape, strides, item_bytes, float_type, gpu)


def _dense_strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
