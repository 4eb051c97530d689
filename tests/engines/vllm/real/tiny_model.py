"""Writes real architectures with tiny, seeded random weights. The work runs in a fresh process."""

import json

from architectures import ARCHITECTURES, VOCABULARY, WIDTH
from processes import Process

NAME = "gpucache-tests/tiny"
COMMIT = "0123456789" * 4
_WEIGHT_SCALE = 0.1  # With the usual small weights, the tokens hardly depend on the KV.


def write_model(folder, architecture="llama", seed=0, **changes):
    """Returns the folder. `changes` replace fields of the architecture's config."""
    with Process() as process:
        process.run(_write_model, folder, ARCHITECTURES[architecture] | changes, seed)
    return folder


def write_to_hub_cache(hub_cache, architecture="llama", seed=0, *, name=NAME, commit=COMMIT):
    """Lays a model out as a download is. An engine finds it with `HF_HUB_CACHE` set."""
    repository = hub_cache / "--".join(["models", *name.split("/")])
    write_model(repository / "snapshots" / commit, architecture, seed)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return name


def write_adapter(folder, seed):
    """Writes a LoRA adapter for the Llama, and returns the folder."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with Process() as process:
        process.run(_write_adapter_weights, folder, seed)
    return folder


def _write_model(folder, fields, seed):
    import tokenizers
    import torch
    import transformers

    fields = {"initializer_range": _WEIGHT_SCALE, **fields}
    model_class = getattr(transformers, fields.pop("architecture"))
    torch.manual_seed(seed)
    model_class(model_class.config_class(**fields)).to(torch.bfloat16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _write_adapter_weights(folder, seed):
    import torch
    from safetensors.torch import save_file

    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    torch.manual_seed(seed)
    down, up = torch.randn(8, WIDTH), torch.randn(WIDTH, 8) / 20
    save_file({name.format("A"): down, name.format("B"): up}, folder / "adapter_model.safetensors")
