"""The model that is served, and what its config says of its sizes. `describe` needs vLLM."""

import importlib.metadata
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}


@dataclass(frozen=True, slots=True)
class Shape:
    """A Llama that needs no download, because its weights are random."""

    title: str
    kv_tokens: int  # the room of vLLM's own cache, where the machine has it
    config: Mapping[str, int]


SHAPES = {
    "8b": Shape(
        "Llama-3-8B's shape",
        128 << 10,
        {
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
        },
    ),
    # At 12 KiB of KV a token, 32 requests of 35K tokens fit beside a second engine.
    "small": Shape(
        "A Llama of 0.6B parameters",
        1152 << 10,
        {
            "num_hidden_layers": 24,
            "hidden_size": 896,
            "intermediate_size": 4864,
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
            "vocab_size": 128256,
        },
    ),
}


@dataclass(frozen=True, slots=True)
class ModelChoice:
    """What the user asked for. With no name, the model is random and has the given shape."""

    name: str | None
    shape: Shape
    random_weights: bool
    engine_args: Mapping[str, Any]

    @property
    def is_random(self) -> bool:
        return self.name is None or self.random_weights

    def arguments(self, scratch: Path) -> dict[str, Any]:
        """The engine arguments that select this model."""
        if self.name is None:
            (scratch / "config.json").write_text(json.dumps({**_LLAMA, **self.shape.config}))
        random = {"load_format": "dummy", "skip_tokenizer_init": True} if self.is_random else {}
        return {"model": self.name or str(scratch), **random, **self.engine_args}


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    is_random: bool
    dtype: str
    vocabulary: int
    context_tokens: int
    kv_bytes_per_token: int
    weight_bytes: int | None  # None where the config does not tell
    gpus: int
    vllm: str
    torch: str


def describe(choice: ModelChoice, scratch: Path) -> Model:
    import vllm

    arguments = vllm.AsyncEngineArgs(**choice.arguments(scratch))
    config = arguments.create_model_config()
    vectors = 1 if config.use_mla else 2 * config.get_total_num_kv_heads()
    item_bytes = 1 if arguments.kv_cache_dtype.startswith("fp8") else config.dtype.itemsize
    layer_bytes = vectors * config.get_head_size() * item_bytes
    return Model(
        name=choice.name or choice.shape.title,
        is_random=choice.is_random,
        dtype=str(config.dtype).removeprefix("torch."),
        vocabulary=config.get_vocab_size(),
        context_tokens=config.max_model_len,
        kv_bytes_per_token=config.get_total_num_hidden_layers() * layer_bytes,
        weight_bytes=_weight_bytes(config),
        gpus=arguments.tensor_parallel_size
        * arguments.pipeline_parallel_size
        * arguments.data_parallel_size,
        vllm=vllm.__version__,
        torch=importlib.metadata.version("torch"),
    )


def _weight_bytes(config: Any) -> int | None:
    """Counts the parameters of a copy that has shapes and no memory."""
    import torch
    import transformers

    if config.quantization:
        return None
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config.hf_config, trust_remote_code=config.trust_remote_code
            )
    except Exception:  # noqa: BLE001 - transformers has no class for it, or cannot build one
        return None
    return model.num_parameters() * config.dtype.itemsize
