"""A small Llama of seeded random weights, laid out as a download from a model hub is."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

NAME = "gpucache-tests/tiny"
COMMIT = "0123456789" * 4
CONFIG_DIR = Path(__file__).with_name("model")
LAYERS, WIDTH, VOCABULARY = 3, 256, 1000
_WEIGHT_SCALE = 0.1  # With the usual small weights, the tokens hardly depend on the KV.


def write_to_hub_cache(hub_cache):
    repository = hub_cache / "--".join(["models", *NAME.split("/")])
    snapshot = shutil.copytree(CONFIG_DIR, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(snapshot, initializer_range=_WEIGHT_SCALE)
    save_file(AutoModelForCausalLM.from_config(config).state_dict(), snapshot / "model.safetensors")
    words = models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(snapshot)


def write_adapter(path, seed):
    """Returns the adapter as `--lora-modules` takes it."""
    path.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    torch.manual_seed(seed)
    down, up = torch.randn(8, WIDTH), torch.randn(WIDTH, 8) / 20
    save_file({name.format("A"): down, name.format("B"): up}, path / "adapter_model.safetensors")
    return f"{path.name}={path}"
