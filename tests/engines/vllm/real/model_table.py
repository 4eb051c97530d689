"""The kinds of model and of engine that test_models.py runs, and what each needs of a machine."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from processes import ON_GPU


@dataclass(frozen=True, slots=True)
class Row:
    architecture: str
    arguments: Mapping = field(default_factory=dict)  # of `Engine`
    draft: str | None = None  # the method of speculative decoding
    in_ci: bool = False
    is_recurrent: bool = False
    has_windows: bool = False
    hits_at_forks: bool = True
    has_indexer: bool = False
    needs_gpu: str | None = None  # why the CPU cannot run it
    gpu_kernels: tuple[str, ...] = ()  # files in vLLM's package that a small copy of it may lack

    def reason_to_skip(self):
        if not ON_GPU:
            return self.needs_gpu and f"needs a GPU: {self.needs_gpu}"
        package = Path(importlib.util.find_spec("vllm").origin).parent
        missing = [name for name in self.gpu_kernels if not any(package.glob(name))]
        return missing and f"this copy of vLLM has no {missing[0]}"


_EXPERT_KERNELS = ("_moe_C*",)
# The CPU's kernels take only bfloat16, and a GPU's default kernel needs FlashInfer.
_DELTA_NET = {"dtype": "bfloat16", "additional_config": {"gdn_prefill_backend": "triton"}}
_SPARSE = {
    "arguments": {"block_size": 64, "environment": {"VLLM_DEEP_GEMM_WARMUP": "skip"}},
    "has_indexer": True,
    "gpu_kernels": ("third_party/deep_gemm",),
}
_PROCESSES = {"core_process": True}

ROWS = {
    "Llama": Row("llama"),
    "Gemma3-windows": Row("gemma3", _PROCESSES, in_ci=True, has_windows=True),
    "LFM2-convolutions": Row("lfm2", is_recurrent=True),
    "NemotronH-Mamba": Row("nemotron_h", in_ci=True, is_recurrent=True),
    "Granite-Mamba": Row("granite_hybrid", _PROCESSES, is_recurrent=True),
    "FalconH1-Mamba-in-every-layer": Row("falcon_h1", is_recurrent=True),
    # vLLM finds a fork by the blocks of full attention, and this model has none.
    "Mamba2-alone": Row("mamba2", is_recurrent=True, hits_at_forks=False),
    "Qwen3.5-delta-net": Row("qwen3_5", _DELTA_NET, in_ci=True, is_recurrent=True),
    "Qwen3Next-delta-net-and-experts": Row(
        "qwen3_next", _DELTA_NET, is_recurrent=True, gpu_kernels=_EXPERT_KERNELS
    ),
    "Qwen3-experts": Row("qwen3_moe", gpu_kernels=_EXPERT_KERNELS),
    "DeepSeekV3-MLA": Row("deepseek_v3", in_ci=True),
    "DeepSeekV3.2-sparse": Row("deepseek_v32", **_SPARSE),
    "GLM5-sparse": Row("glm5", **_SPARSE),
    "Llama-FP8": Row("llama", {"kv_cache_dtype": "fp8"}, needs_gpu="FP8 on a CPU needs AVX-512"),
    "Llama-ngram": Row("llama", draft="ngram"),
    "Llama-draft-model": Row("llama", draft="draft_model"),
    "Llama-EAGLE": Row("llama", draft="eagle", in_ci=True),
    "Qwen3.5-MTP": Row(
        "qwen3_5",
        _DELTA_NET,
        draft="mtp",
        is_recurrent=True,
        needs_gpu="drafts beside recurrent state need Triton",
    ),
}
