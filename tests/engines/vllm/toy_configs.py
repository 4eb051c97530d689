"""vLLM's own configs and cache plans for a model of a few layers, in each version."""

import copy
import dataclasses
import functools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK = 16
WINDOW = 40
CHUNK = 64
VERSION = vllm.__version_tuple__[:2]
IS_0_32 = VERSION == (0, 32)


@functools.cache
def _plain_config():
    model = str(Path(__file__).with_name("model"))
    arguments = EngineArgs(
        model=model,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=512,
    )
    with (
        # From 0.35 on, vLLM asks for Triton, although no kernel runs here.
        mock.patch("vllm.triton_utils.HAS_TRITON", True),
        # vLLM would import itself again in another process to inspect the model's class.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    ):
        return arguments.create_engine_config()


def engine_config(options, changes):
    """`changes` maps a dotted path in vLLM's config to its value."""
    config = copy.deepcopy(_plain_config())
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="GpucacheConnector",
        kv_connector_module_path="gpucache.engines.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={k: v for k, v in options.items() if v is not None},
    )
    config.cache_config.block_size = BLOCK
    config.cache_config.mamba_block_size = BLOCK
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    for path, value in changes.items():
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, config)
        assert hasattr(owner, name), path
        setattr(owner, name, value)
    return config


def under_multi_connector(config, **other):
    """Puts another connector, given by the fields in which its settings differ, before ours."""
    ours = dataclasses.asdict(config.kv_transfer_config)
    del ours["engine_id"]
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"connectors": [ours | other, ours]},
    )


def rank_config(config, rank, layer_names, backend):
    own = copy.deepcopy(config)
    own.parallel_config.rank = rank
    layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
    own.compilation_config.static_forward_context = dict.fromkeys(layer_names, layer)
    return own


def layer(kind):
    """What an attention layer of this kind tells the engine of its cache."""
    shape = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16}
    if kind == "mamba":
        shape = {"block_size": BLOCK, "shapes": ((8,),), "dtypes": (torch.float32,)}
        mode = {"mamba_cache_mode": "align"} if IS_0_32 else {}
        spec = specs.MambaSpec(**shape, **mode, page_size_padded=BLOCK * 64)
        return _managed(spec, managers.MambaManager, enable_prefix_caching=True)
    if kind == "indexer":
        shape |= {"num_kv_heads": 1, "head_size": 12, "dtype": torch.uint8, "max_tp_shards": 1}
        spec = specs.MLAAttentionSpec(**shape, cache_role=specs.SparseCacheRole.INDEXER)
        return _managed(spec, managers.FullAttentionManager)
    if kind == "mla":
        spec = specs.MLAAttentionSpec(**shape | {"num_kv_heads": 1}, max_tp_shards=1)
        return _managed(spec, managers.FullAttentionManager)
    if kind == "fp8":
        shape |= {"dtype": torch.uint8, "kv_quant_mode": specs.KVQuantMode.FP8_PER_TENSOR}
    if kind == "narrow window":  # vLLM evens out the pages by giving this layer longer blocks.
        shape |= {"num_kv_heads": 1}
    name, manager, reach = {
        "window": ("SlidingWindow", "SlidingWindow", {"sliding_window": WINDOW}),
        "chunk": ("ChunkedLocalAttention",) * 2 + ({"attention_chunk_size": CHUNK},),
        "sink": ("SinkFullAttention",) * 2 + ({"sink_len": BLOCK},),
    }.get(kind.split()[-1], ("FullAttention", "FullAttention", {}))
    spec = (
        getattr(specs, f"{name}Spec")(**shape, **reach) if IS_0_32 else specs.AttentionSpec(**shape)
    )
    return _managed(spec, getattr(managers, f"{manager}Manager"), **reach)


def _managed(spec, manager, **params):
    if IS_0_32:
        return spec
    return specs.KVCacheLayerConfig(specs.ManagerConfig(manager, manager.Params(**params)), spec)


def cache_plans(config, layers_by_rank):
    """Each worker's KVCacheConfig, and the scheduler's."""
    memory = [1 << 30] * len(layers_by_rank)
    if IS_0_32:
        managers.register_all_kvcache_specs(config)
        plans = kv_cache_utils.get_kv_cache_configs(config, layers_by_rank, memory)
    else:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, layers_by_rank)
        if VERSION >= (0, 36):
            plan, plans = planning.plan_kv_cache(config, layers_by_rank, memory, groups)
            return plans, plan
        plans = planning.get_kv_cache_configs(config, layers_by_rank, memory, groups)
    return plans, kv_cache_utils.generate_scheduler_kv_cache_config(plans)
