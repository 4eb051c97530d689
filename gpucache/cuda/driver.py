"""Loads the CUDA driver at its first use, and turns its errors into exceptions. Any thread."""

import functools
from typing import Any

from gpucache.errors import Cause, Fault, Unavailable


class CudaError(Fault):
    def __init__(self, detail: str) -> None:
        super().__init__(Cause.GPU_FAILED, detail)


@functools.cache
def load() -> Any:
    """Return the initialised `cuda.bindings.driver` module, or raise `Unavailable`."""
    try:
        from cuda.bindings import driver

        checked(driver.cuInit, 0)
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable("no GPU: the NVIDIA driver (libcuda.so.1) could not be loaded") from error
    except CudaError as error:
        raise Unavailable(f"no GPU: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None
    return driver


def checked(function: Any, *arguments: Any) -> Any:
    """Call the driver, and return the call's first result if it has one."""
    status, *results = function(*arguments)
    if status:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
