"""The transformers integration."""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.transformers.prefix_cache import PrefixCache
else:
    __getattr__ = lazy_exports(__name__, PrefixCache="prefix_cache")

__all__ = ["PrefixCache"]
