"""Writes real architectures with tiny, seeded random weights. The work runs in a fresh process."""

import json
import re

from architectures import ARCHITECTURES, IMAGE_TOKEN, VOCABULARY, WIDTH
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


def write_eagle(folder, seed=0):
    """Writes an EAGLE head for the Llama, and returns the folder."""
    with Process() as process:
        process.run(_write_eagle, folder, seed)
    return folder


def write_adapter(folder, seed):
    """Writes a LoRA adapter for the Llama, and returns the folder."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with Process() as process:
        process.run(_write_adapter_weights, folder, seed)
    return folder


def _write_model(folder, fields, seed):
    import torch
    import transformers

    fields = {"initializer_range": _WEIGHT_SCALE, **fields}
    if "text_config" in fields:
        fields["text_config"] = {"initializer_range": _WEIGHT_SCALE, **fields["text_config"]}
    model_class = getattr(transformers, fields.pop("architecture"))
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**fields)).to(torch.bfloat16)
    weights = model.state_dict()
    for name, weight in weights.items():
        if name.endswith(".A_log"):  # With the usual decay, a state forgets within a few tokens.
            weight.fill_(-4)
    if fields.get("mtp_num_hidden_layers"):
        weights |= _prediction_layer(model)
    model.save_pretrained(folder, state_dict=weights)
    if vision := fields.get("vision_config"):
        _use_published_names(folder / "model.safetensors")
    _write_tokenizer(folder, vision)


def _use_published_names(path):
    """vLLM reads LLaVA's encoder under a name that transformers no longer writes."""
    from safetensors.torch import load_file, save_file

    weights = {
        re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): each.clone()
        for name, each in load_file(path).items()
    }
    save_file(weights, path)


def _prediction_layer(model):
    """Qwen3.5's layer that drafts tokens, which transformers leaves out."""
    import torch

    last = model.model.layers[-1].state_dict(prefix="mtp.layers.0.")
    weights = {name: weight.clone() for name, weight in last.items()}
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(WIDTH, dtype=model.dtype)
    weights["mtp.fc.weight"] = torch.randn(WIDTH, 2 * WIDTH, dtype=model.dtype) * _WEIGHT_SCALE
    return weights


def _write_eagle(folder, seed):
    import torch
    from safetensors.torch import load_file, save_file

    _write_model(folder, ARCHITECTURES["llama"] | {"num_hidden_layers": 1}, seed)
    weights = {
        name.removeprefix("model."): weight
        for name, weight in load_file(folder / "model.safetensors").items()
        if ".layers." in name and "input_layernorm" not in name
    }
    weights["fc.weight"] = torch.randn(WIDTH, 2 * WIDTH) * _WEIGHT_SCALE
    save_file(weights, folder / "model.safetensors")


def _write_tokenizer(folder, vision):
    import tokenizers
    import transformers

    words = {"<image>" if n == IMAGE_TOKEN else f"w{n}": n for n in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    if vision:
        tokenizer.add_special_tokens(["<image>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    tokenizer.save_pretrained(folder)
    if vision:
        pixels = vision["image_size"]
        transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(size={"shortest_edge": pixels}, crop_size=pixels),
            tokenizer,
            patch_size=vision["patch_size"],
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ).save_pretrained(folder)


def _write_adapter_weights(folder, seed):
    import torch
    from safetensors.torch import save_file

    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    torch.manual_seed(seed)
    down, up = torch.randn(8, WIDTH), torch.randn(WIDTH, 8) / 20
    save_file({name.format("A"): down, name.format("B"): up}, folder / "adapter_model.safetensors")
