"""Refuses the kinds of cache that the connector cannot store. Each vLLM process runs it."""

from typing import Any

from gpucache import ConfigError

# Classes are matched by exact name, because a subclass, as for attention sinks, has other rules.
_SPECS = {
    "AttentionSpec",
    "ChunkedLocalAttentionSpec",
    "FullAttentionSpec",
    "MambaSpec",
    "MLAAttentionSpec",
    "SlidingWindowMLASpec",
    "SlidingWindowSpec",
}


def layer_specs(group: Any) -> dict[str, Any]:
    """The cache spec of each of a group's layers."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    # vLLM 0.32 has one spec for the group, and that spec may hold one for each layer.
    spec = group.kv_cache_spec
    return dict(getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec))


def holds_state(spec: Any) -> bool:
    """Whether a page is a recurrent state, as of Mamba, a gated delta net or a convolution."""
    return type(spec).__name__ == "MambaSpec"


def check_caches(config: Any, kv_cache_config: Any) -> None:
    groups = kv_cache_config.kv_cache_groups
    specs = [spec for group in groups for spec in layer_specs(group).values()]
    if unknown := {type(spec).__name__ for spec in specs} - _SPECS:
        raise cannot_store(f"a cache of {' or '.join(sorted(unknown))}")
    if not groups:
        raise cannot_store("a model with no KV cache")
    if any(map(holds_state, specs)) and not config.cache_config.enable_prefix_caching:
        raise ConfigError(
            "vLLM keeps a recurrent state at a block's end only for its own prefix cache; "
            "add --enable-prefix-caching"
        )
    if len(kv_cache_config.prefix_cacheable_group_ids) < len(groups):
        raise cannot_store("a cache that vLLM keeps out of prefix caching")
    if any(group.host_resident for group in groups):
        raise cannot_store("a cache that vLLM keeps in host memory (HiSparse)")


def cannot_store(what: str) -> ConfigError:
    return ConfigError(f"gpucache cannot store {what}; run this model without the connector")
