"""A prefix cache around the `generate` method of a transformers model.

A model's cache has up to three parts. Full attention keeps every token's KV, and that is stored
block by block. A sliding window keeps only the last tokens' KV, and a recurrent layer keeps one
state. Those two are stored only at checkpoints: block boundaries where a later prompt is likely to
resume.

| File | Job |
|---|---|
| prefix_cache.py | Restores before `generate`, and saves after it. |
| arguments.py | Decides whether a call can use the cache. |
| checkpoints.py | Stops the prefill, and watches the answer, to take checkpoints. |
| blocks.py | Finds, loads and saves the three parts. |
| layout.py | Says which tensors of a transformers cache belong to which part. |
| model.py, probe.py | Refuse a model by what it is made of, and by how it behaves. |
| weights.py, identity.py | Name the weights and the config, and notice when they change. |
| released.py | Gives the contract under which the released adapter stored its blocks. |
"""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.transformers.prefix_cache import PrefixCache
else:
    __getattr__ = lazy_exports(__name__, PrefixCache="prefix_cache")

__all__ = ["PrefixCache"]
