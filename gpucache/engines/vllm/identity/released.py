"""The contracts under which the first release stored blocks. A worker runs it at its start.

They are only read. They name weights by a path and a revision, so they are used only where that is
known to be right: for a commit on a model hub. Nothing here may change.
"""

import dataclasses
import hashlib
import json
import os
from typing import Any

from gpucache import EngineBlockContract
from gpucache.engines.vllm.identity.files import hub_commit

_KEPT = (
    "engine",
    "group",
    "spec",
    "layer_specs",
    "byte_order",
    "attention",
    "device",
    "cp_interleave",
)
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
_DRAFTS_WITHOUT_OTHER_WEIGHTS = ("ngram", "ngram_gpu", "suffix", "mtp")


def released_contract(config: Any, contract: EngineBlockContract) -> EngineBlockContract | None:
    """What the first release called `contract`, or None if its blocks could be of other weights."""
    model, draft = config.model_config, config.speculative_config
    if not (hub := hub_commit(config)):
        return None
    name, commit = hub
    if config.kv_transfer_config.get_from_extra_config("revision", commit) != commit:
        return None
    if draft is not None and draft.method not in _DRAFTS_WITHOUT_OTHER_WEIGHTS:
        return None
    if config.cache_config.kv_cache_dtype_skip_layers:  # That release did not tell these apart.
        return None
    hf_config = {k: v for k, v in model.hf_config.to_dict().items() if k != "_name_or_path"}
    media = [getattr(model.multimodal_config, field, None) for field in _MEDIA_FIELDS]
    extra = {
        **{field: contract.extra[field] for field in _KEPT},
        "model_dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization or "none",
        "config": _digest([hf_config, getattr(model, "quantization_config", None), media]),
        "max_model_len": model.max_model_len,
        "hash": config.cache_config.prefix_caching_hash_algo,
        "hash_seed": _digest(os.environ.get("PYTHONHASHSEED")),
    }
    if draft is not None:
        extra["draft"] = f"{draft.method} {draft.model} {draft.revision}"
    return dataclasses.replace(contract, model=name, revision=commit, extra=extra)


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
