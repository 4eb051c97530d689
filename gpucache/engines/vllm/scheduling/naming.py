"""Knows the name of the whole engine's weights, and when to take it again.

The scheduler's thread runs it.
"""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpucache import ConfigError
from gpucache.engines.vllm.execution import calls
from gpucache.engines.vllm.identity.weights import RankWeights
from gpucache.engines.vllm.scheduling.engine_core import EngineCore

_NAME_BYTES = 16
_RETRY_S = 10.0  # Weights that could not be read, as on a full GPU, are tried again after this.
# vLLM calls these methods of its workers by itself. None of them writes to the weights.
_READ_ONLY_CALLS = (
    *("check_health", "compute_weight_checksums", "flush_aux_output", "get_model_inspection"),
    *("has_incomplete_weight_update", "synchronize_device"),
)
_log = logging.getLogger("gpucache")


class WeightsNamer:
    """Asks the workers for their weights' names. Only the scheduler's thread calls it.

    `is_in_doubt` is true after everything that could have written to the weights, and the scheduler
    calls `name` before it next uses the cache. Weights that cannot be named get a random name, so
    that their blocks hit only in this engine, or None if they cannot even be read.
    """

    def __init__(self, config: Any) -> None:
        options = config.kv_transfer_config.kv_connector_extra_config
        self.core = EngineCore.find(options)
        self._doubt_from = math.inf
        self._has_revision = "revision" in options
        self._was_called = False  # whether a program has called the workers since the last naming
        self._ranks: list[RankWeights] = []
        self._name = b""
        if self.core:
            self.core.intercept("collective_rpc", self._call_workers)
            self.core.intercept("add_lora", self._add_adapter)
        elif self._has_revision:
            _log.warning(
                "gpucache: found no vLLM engine core, so only `revision` names the weights"
            )
        else:
            raise ConfigError(
                "cannot tell which weights this engine has, since vLLM's engine core is not its "
                'caller; add "kv_connector_extra_config": {"revision": "NAME"} to '
                "--kv-transfer-config, with a new name whenever the weights change"
            )

    @property
    def is_in_doubt(self) -> bool:
        return time.monotonic() >= self._doubt_from

    def doubt(self) -> None:
        self._doubt_from = -math.inf

    def name(self, *, at_start: bool = False) -> tuple[bytes | None, set[int]]:
        """Returns the weights' name, and the ids of the adapters that were replaced."""
        self._doubt_from = math.inf
        if not self.core:
            return b"" if at_start else os.urandom(_NAME_BYTES), set()
        answers = self.core.call_workers(calls.name_weights, at_start)
        ranks = [weights for weights, _ in answers]
        replaced = {adapter_id for _, ids in answers for adapter_id in ids}
        if not all(ranks):
            self._doubt_from = time.monotonic() + _RETRY_S
            return None, replaced
        self._name = self._joined(ranks, at_start=at_start)
        self._ranks, self._was_called = ranks, False
        return self._name, replaced

    def note_update(self) -> None:
        self._was_called = True
        if self.core:
            self.doubt()

    def _joined(self, ranks: Sequence[RankWeights], *, at_start: bool) -> bytes:
        why = next((each.why_partial for each in ranks if each.why_partial), None)
        if why and not at_start:
            is_equal = [each.readable for each in ranks] == [each.readable for each in self._ranks]
            if is_equal and not self._was_called:
                return self._name
            return _private(f"{why}, and they may have changed", "restart it to share again")
        is_unknown = any(each.why_partial and each.rest is None for each in ranks)
        if is_unknown and not self._has_revision:
            return _private(why, 'give it a "revision" that names them')
        text = repr([(each.name, each.rest) for each in ranks])
        return hashlib.sha256(text.encode()).digest()[:_NAME_BYTES]

    def _call_workers(
        self, usual: Callable[..., Any], method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if method not in _READ_ONLY_CALLS:
            self.note_update()
        return usual(method, *args, **kwargs)

    def _add_adapter(self, usual: Callable[..., Any], lora_request: Any) -> Any:
        if lora_request.load_inplace:
            self.doubt()
        return usual(lora_request)


def _private(why: str | None, cure: str) -> bytes:
    _log.warning(
        "gpucache: cannot name all of vLLM's weights (%s), so this engine hits only what it "
        "saves itself; %s",
        why,
        cure,
    )
    return os.urandom(_NAME_BYTES)
