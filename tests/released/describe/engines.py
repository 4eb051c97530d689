"""The options that the vLLM connector and the SGLang backend take, found without those engines."""

import importlib.machinery
import inspect
import re
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import gpucache

# The last two are installed, but take seconds to import.
REPLACED = {"vllm", "sglang", "torch", "transformers"}


class _Empty(type):
    """A class that stands for any name of a replaced module. Its attributes are such classes."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, _empty_class(name))
        return getattr(cls, name)


def _empty_class(name):
    members = {"__init__": lambda *_, **__: None, "__call__": lambda _, decorated: decorated}
    return _Empty(name, (), members)


class _EmptyModules:
    """An import hook that answers for the replaced packages and all their modules."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] in REPLACED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        names = _empty_class(module.__name__)
        module.__getattr__ = lambda name: getattr(names, name)


def replace_engines():
    sys.meta_path.insert(0, _EmptyModules())


def describe():
    """An engine knows an option if it refuses the name in capitals and offers the right one."""
    candidates = ["revision", "namespace", *inspect.signature(gpucache.connect).parameters]
    for engine, start in (("vllm", _start_vllm), ("sglang", _start_sglang)):
        yield (engine,)
        for name in candidates:
            try:
                start({name.upper(): "x"})
            except gpucache.ConfigError as refusal:
                if {name, name.upper()} <= set(re.findall(r"\w+", str(refusal))):
                    yield (f"{engine} {name}",)


def _start_vllm(options):
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

    from gpucache.engines.vllm import GpucacheConnector

    config = MagicMock()
    config.kv_transfer_config.kv_connector_extra_config = options
    config.kv_transfer_config.kv_load_failure_policy = "recompute"
    config.speculative_config = None
    config.parallel_config.prefill_context_parallel_size = 1
    config.model_config.is_diffusion = config.model_config.enable_sleep_mode = False
    config.cache_config.prefix_caching_hash_algo = "sha256"
    specs = {"layer": type("FullAttentionSpec", (), {})()}
    caches = MagicMock(
        kv_cache_groups=[MagicMock(kv_cache_specs=specs, host_resident=False)],
        prefix_cacheable_group_ids=[0],
        needs_kv_cache_zeroing=False,
    )
    GpucacheConnector(config, KVConnectorRole.SCHEDULER, caches)


def _start_sglang(options):
    from gpucache.engines.sglang import GpucacheStorage

    GpucacheStorage(SimpleNamespace(extra_config=options))
