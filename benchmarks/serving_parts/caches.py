"""The caches that are compared, and what each one needs. Plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Cache:
    """One column of the report. Every cache with a connector gets the same host memory."""

    title: str
    connector: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # its kv_connector_extra_config
    environment: Mapping[str, str] = field(default_factory=dict)
    link_bytes_per_s: float | None = None  # holds the TCP link to its server to this rate
    has_gpu_tier: bool = False
    engines: int = 1  # With two, each turn of a chat goes to the one that did not have the last.
    has_members: bool = (
        False  # Each engine has its own member of a fleet, with all the host memory.
    )
    is_resident: bool = False  # vLLM's own cache gets the GPU tier's memory, and is not emptied
    needs_gpu: bool = False
    is_default: bool = True

    @property
    def has_server(self) -> bool:
        return self.connector == "GpucacheConnector"

    @property
    def has_lmcache_server(self) -> bool:
        return self.connector == "LMCacheMPConnector"

    @property
    def has_link(self) -> bool:
        return self.options.get("data_path") == "tcp"

    def always_loading(self) -> Self:
        """For the check alone. It has no slow link, on which a load may run out of time."""
        return replace(self, options={**self.options, "always_load": True}, link_bytes_per_s=None)


CACHES = {
    "none": Cache("No cache"),
    # By default this connector saves prompts alone, and so misses a chat's earlier answers.
    "offloading": Cache(
        "vLLM's `OffloadingConnector`",
        "OffloadingConnector",
        {"offload_prompt_only": False},
        needs_gpu=True,
    ),
    "offloading-defaults": Cache(
        "vLLM's `OffloadingConnector` with its defaults",
        "OffloadingConnector",
        needs_gpu=True,
        is_default=False,
    ),
    "simple": Cache(
        "vLLM's `SimpleCPUOffloadConnector`",
        "SimpleCPUOffloadConnector",
        environment={"THP_MEM_ALLOC_ENABLE": "1"},  # huge pages, which our server asks for too
        needs_gpu=True,
    ),
    # By default LMCache too saves prompts alone, and it reports its use to its makers.
    "lmcache": Cache(
        "LMCache",
        "LMCacheMPConnector",
        {"lmcache.mp.save_decode_cache": True, "lmcache.mp.eager_prefetch": True},
        # Importing it starts CUDA, which a forked engine could not use.
        {"LMCACHE_TRACK_USAGE": "false", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
        is_default=False,
    ),
    # With "shared" in place of "auto", a fall back to TCP is an error and not a slow figure.
    "shared": Cache("gpucache, shared path", "GpucacheConnector", {"data_path": "shared"}),
    "tcp": Cache("gpucache, TCP", "GpucacheConnector", {"data_path": "tcp"}),
    "tcp-slow": Cache(
        "gpucache, TCP at 1 GB/s", "GpucacheConnector", {"data_path": "tcp"}, link_bytes_per_s=1e9
    ),
    "gpu-tier": Cache(
        "gpucache, GPU tier",
        "GpucacheConnector",
        {"data_path": "shared"},
        has_gpu_tier=True,
        needs_gpu=True,
    ),
    "resident": Cache("All KV resident", is_resident=True),
    "members": Cache(
        "gpucache, from another member",
        "GpucacheConnector",
        {"data_path": "shared"},
        engines=2,
        has_members=True,
        is_default=False,
    ),
}
CACHES |= {
    f"{name}-raw": replace(
        each,
        title=f"{each.title}, not packed",
        options={**each.options, "packed": False},
        needs_gpu=True,
        is_default=False,
    )
    for name, each in CACHES.items()
    if name in ("shared", "gpu-tier")
}
# The offloaders split the host memory between the two engines, which share gpucache's server.
CACHES |= {
    f"{name}-pair": replace(each, title=f"{each.title}, two engines", engines=2, is_default=False)
    for name, each in CACHES.items()
    if name in ("offloading", "simple", "shared")
}


def transfer_config(cache: Cache, host_bytes: int, server: Mapping[str, Any]) -> dict[str, Any]:
    """The value of `--kv-transfer-config`. `server` holds the options that name its server."""
    config = {"kv_connector": cache.connector, "kv_role": "kv_both"}
    if cache.has_lmcache_server:
        return config | {
            # Without this path vLLM falls back to an older connector of its own.
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {**server, **cache.options},
        }
    if not cache.has_server:
        room = {"cpu_bytes_to_use": host_bytes // cache.engines}
        return config | {"kv_connector_extra_config": {**room, **cache.options}}
    return config | {
        "kv_connector_module_path": "gpucache.engines.vllm",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {**server, **cache.options},
    }
