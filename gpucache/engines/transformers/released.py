"""The contract under which the released adapter stored blocks. The caller's thread runs it.

That contract names weights by a hub commit and a sample of their values. Its blocks are read only
for a model whose weights equal that commit's files, and none is ever written. Nothing that goes
into the contract may change here.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub
from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import revert_weight_conversion

from gpucache import EngineBlockContract, InvalidArgument
from gpucache.engines.transformers.layout import Layout
from gpucache.engines.transformers.model import is_multimodal, unwrapped

_UNHASHED_FIELDS = {"_name_or_path", "architectures", "eos_token_id", "use_cache"}
_SAMPLES_PER_TENSOR = 64


def released_contract(
    model: Any, layout: Layout, todays: EngineBlockContract, revision: str | None
) -> EngineBlockContract | None:
    """Returns None unless the model is from the hub, and of a kind that the release took."""
    only_kv = all(each.place.field in ("keys", "values") for each in layout.full)
    if layout.needs_checkpoints or not only_kv or is_multimodal(model):
        return None
    if (snapshot := _snapshot(model.config, revision)) is None:
        return None
    config = {k: v for k, v in model.config.to_dict().items() if k not in _UNHASHED_FIELDS}
    encoded = json.dumps(config, sort_keys=True, default=str).encode()
    extra = {
        "engine": f"transformers {transformers.__version__}",
        "config": hashlib.sha256(encoded).hexdigest(),
        "weights_sample": _sample_digest(model.parameters()),
    }
    with contextlib.suppress(InvalidArgument):  # The release could not use such a name either.
        name = model.config.name_or_path
        return dataclasses.replace(
            todays, model=name, revision=revision or snapshot.name, extra=extra
        )
    return None


@torch.no_grad()
def has_hub_weights(model: Any, revision: str | None) -> bool:
    """Whether every weight equals the downloaded one. It reads the files, a tensor at a time."""
    inner = unwrapped(model)
    if (snapshot := _snapshot(model.config, revision)) is None:
        return False
    try:
        return _has_new_rotary_tables(inner) and _equals_files(inner, snapshot)
    except (OSError, RuntimeError, TypeError, ValueError, LookupError, SafetensorError):
        return False


def _has_new_rotary_tables(model: Any) -> bool:
    """No file holds these tables, and a cast of the whole model rounds them."""
    return all(
        torch.allclose(each.inv_freq.float().cpu(), type(each)(model.config).inv_freq.cpu(), atol=0)
        for each in model.modules()
        if "inv_freq" in each._buffers
    )


def _equals_files(model: Any, snapshot: Path) -> bool:
    saved = model.state_dict().keys()
    tensors = [*model.named_parameters(), *(e for e in model.named_buffers() if e[0] in saved)]
    with contextlib.ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in sorted(snapshot.glob("*.safetensors")):
            file = stack.enter_context(safe_open(path, "pt"))
            files.update(dict.fromkeys(file.keys(), file))
        for name, tensor in tensors:
            for key, ours in revert_weight_conversion(model, {name: tensor}).items():
                key = key if key in files else key.removeprefix(f"{model.base_model_prefix}.")
                if key not in files or not torch.equal(files[key].get_tensor(key).to(ours), ours):
                    return False
    return True


def _snapshot(config: Any, revision: str | None) -> Path | None:
    name = config.name_or_path
    if not name or os.path.exists(name):
        return None
    repository = Path(hub.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    snapshots = list(repository.glob("snapshots/*"))
    # Newer versions do not record the commit, but it is certain if only one was downloaded.
    if len(snapshots) > 1:
        commit = getattr(config, "_commit_hash", None) or revision
        snapshots = [each for each in snapshots if each.name == commit]
    return snapshots[0] if snapshots else None


def _sample_digest(weights: Iterable[torch.Tensor]) -> str:
    samples = defaultdict(list)
    for weight in weights:
        if type(data := weight.data) is torch.Tensor:
            step = data.numel() // _SAMPLES_PER_TENSOR | 1
            samples[data.dtype, data.device].append(data.flatten()[::step])
    digest = hashlib.sha256()
    for alike in samples.values():
        digest.update(torch.cat(alike).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
