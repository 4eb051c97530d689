"""Lets SGLang run on a CPU without its compiled kernels. Import it before SGLang."""

import importlib.util
import os
import pkgutil
import sys
import types
from pathlib import Path

import torch

# SGLang would import several hundred models, which takes longer than all its other imports.
_MODELS = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
_UNUSED = {each.name for each in pkgutil.iter_modules([_MODELS])} - {
    *("llama", "deepseek_v2", "qwen3_moe"),
}
os.environ.update(
    SGLANG_DISABLED_MODEL_ARCHS=",".join(_UNUSED),
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    HF_HUB_OFFLINE="1",
)

# SGLang imports torchvision, which describes these two operators as it loads. They come from its
# compiled part, which does not load beside torch's CPU build. Nothing here calls them.
if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def _missing_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def fail(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return fail


sys.modules["sgl_kernel"] = types.ModuleType("sgl_kernel")
sys.modules["sgl_kernel"].__getattr__ = _missing_kernel
# With a draft model SGLang warms this kernel up, by copying a page onto itself.
sys.modules["sgl_kernel"].copy_all_layer_kv_cache_cpu = lambda *_: None


def _copy_pages(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def replace_cuda_calls():
    """Call it only in an engine's own process."""
    from sglang.srt.mem_cache.pool_host import common, mha, mla
    from sglang.srt.models.deepseek_v2 import AttnForwardMethod, DeepseekV2AttentionMLA

    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.zeros, torch.empty, torch.tensor = map(
        _unpinned, (torch.zeros, torch.empty, torch.tensor)
    )
    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct = mla.transfer_kv_direct = _copy_pages
    # The torch_native backend reads keys from the pool, which suits only this form of MLA.
    DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: AttnForwardMethod.MLA
    for name in ("decode_attention_cpu", "extend_attention_cpu"):  # A draft's backend binds these.
        setattr(torch.ops.sgl_kernel, name, _missing_kernel(name))
