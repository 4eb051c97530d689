"""The sglang integration."""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.sglang.storage import GpucacheStorage
else:
    __getattr__ = lazy_exports(__name__, GpucacheStorage="storage")

__all__ = ["GpucacheStorage"]
