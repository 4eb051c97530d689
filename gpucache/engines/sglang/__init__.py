"""The storage backend for SGLang's HiCache, which its extra config names.

storage.py implements SGLang's interface and turns errors into misses. For each host pool that
SGLang registers, contract.py derives a contract or refuses the pool, and pool.py moves that pool's
pages in place. keys.py turns SGLang's page hashes into keys. rates.py has the figures for
SGLang's metrics.

identity.py says which weights the engine has. In a scheduler, watch.py notices what may change
them, tensors.py and model.py name one rank's weights and settings, ranks.py joins the ranks' names,
and naming.py decides whether loads and saves are allowed.
"""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.sglang.storage import GpucacheStorage
else:
    __getattr__ = lazy_exports(__name__, GpucacheStorage="storage")

__all__ = ["GpucacheStorage"]
