"""A prefix cache around the `generate` method of a transformers model.

prefix_cache.py restores a prompt's stored prefix before `generate` and saves the new blocks after
it. model.py inspects the model: it refuses one whose KV cannot be restored, derives the contract,
and notices when the weights change.
"""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.transformers.prefix_cache import PrefixCache
else:
    __getattr__ = lazy_exports(__name__, PrefixCache="prefix_cache")

__all__ = ["PrefixCache"]
