"""Chooses what identifies a backend's weights: their content, or the operator's `revision`.

SGLang's scheduler thread makes an identity, and its prefetch and backup threads ask it.
"""

import inspect
import logging
import sys
from typing import Any, Literal, Protocol

from sglang.srt.runtime_context import get_serving, publish_role

from gpucache import ConfigError
from gpucache.engines.sglang.naming import WeightNames

_log = logging.getLogger("gpucache")
Use = Literal["lookup", "load", "save"]


class Identity(Protocol):
    model: str | None  # the contracts' model, or None for the name that SGLang serves under

    def weights(self, use: Use) -> str:
        """The name under which this use is allowed now, or "" if it must miss."""


def find_identity(revision: str | None) -> Identity:
    """Raises ConfigError where nothing would say which weights the engine runs."""
    if (scheduler := _calling_scheduler()) is None:
        if publish_role() == "scheduler":
            raise ConfigError("gpucache cannot find this SGLang's scheduler; use SGLang 1.0.1")
        _require(revision, "this process has no model")
        return _ByRevision()
    # This imports SGLang's layers, which a process without a model may be unable to load.
    from gpucache.engines.sglang.watch import watch

    found = watch(scheduler, trusts_cache=bool(revision))
    if found.why_hidden:
        _require(revision, found.why_hidden)
        _log.warning(
            "gpucache cannot read all of SGLang's weights (%s), so it relies on the revision; "
            "after an update, this engine shares no blocks until it restarts",
            found.why_hidden,
        )
    return _ByContent(found.architecture, found.names)


class _ByContent:
    """The identity of a model in this process. Any thread may ask it."""

    def __init__(self, model: str, names: WeightNames) -> None:
        self.model: str | None = model
        self._names = {"lookup": names.present, "load": names.for_load, "save": names.for_save}

    def weights(self, use: Use) -> str:
        return self._names[use]()


class _ByRevision:
    """The identity of a backend without a model. Any thread may ask it.

    It ends for good when SGLang's weight version changes.
    """

    def __init__(self) -> None:
        self.model: str | None = None
        self._version = get_serving().weight_version
        self._has_ended = False

    def weights(self, use: Use) -> str:
        if not self._has_ended and get_serving().weight_version != self._version:
            self._has_ended = True
            _log.warning(
                "SGLang has new weights, so gpucache neither loads nor saves for it; attach the "
                "backend again, with a new revision"
            )
        return "" if self._has_ended else f"version {self._version}"


def _calling_scheduler() -> Any:
    """SGLang gives a backend no way to its model, but it is the scheduler that makes a backend."""
    module = sys.modules.get("sglang.srt.managers.scheduler")
    frame = inspect.currentframe()
    while module is not None and frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), module.Scheduler):
            return caller
        frame = frame.f_back
    return None


def _require(revision: str | None, why: str) -> None:
    if not revision:
        raise ConfigError(
            f'gpucache cannot name SGLang\'s weights by their content ({why}); add "revision" to '
            "--hicache-storage-backend-extra-config, and change it whenever they change"
        )
