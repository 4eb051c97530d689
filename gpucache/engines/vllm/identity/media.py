"""Tells a media item's content hash from an id that the caller chose.

vLLM uses a caller's `uuid` in place of the hash. Its own caches end with the process, but with ours
a `uuid` that is used again would find another image's KV. The front end's threads run the marking,
and the scheduler's thread runs the test.
"""

import functools
import re
from typing import Any

from vllm.multimodal.processing.inputs import ProcessorInputs

_CONTENT_HASH = re.compile(r"(content:)?[0-9a-f]{64,128}")  # vLLM adds the tag from 0.35 on.


def first_chosen_id(request: Any) -> int | None:
    """The position of the first media item that is not identified by its content."""
    chosen = (each for each in request.mm_features if not _looks_hashed(each.mm_hash))
    return min((each.mm_position.offset for each in chosen), default=None)


@functools.cache
def mark_chosen_ids() -> None:
    """Has vLLM's front end add a suffix to each caller's id that would pass for a content hash.

    vLLM itself hashes an id together with any processor options, and 0.32 does not tag an id.
    """
    usual = ProcessorInputs.get_mm_hashes

    @functools.wraps(usual)
    def get_mm_hashes(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        hashes = usual(inputs, *args, **kwargs)
        for modality, ids in (inputs.mm_uuid_items or {}).items():
            for index, (chosen, value) in enumerate(
                zip(ids, hashes.get(modality, ()), strict=False)
            ):
                if chosen is not None and _looks_hashed(value):
                    hashes[modality][index] = f"{value}-uuid"
        return hashes

    ProcessorInputs.get_mm_hashes = get_mm_hashes


def _looks_hashed(value: str | None) -> bool:
    return bool(_CONTENT_HASH.fullmatch(value or ""))
