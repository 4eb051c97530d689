"""Reads what a request's caller asks of the cache. It runs on the thread of vLLM's scheduler."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpucache.base.attributes import MAX_LABEL_CHARS
from gpucache.engines.vllm.messages import SaveTerms

_SWITCHES = ("save", "load", "keep")


@dataclass(frozen=True, slots=True)
class Controls:
    """What holds for one request."""

    may_save: bool
    may_load: bool
    terms: SaveTerms


_USUAL = Controls(True, True, SaveTerms())


class ControlReader:
    """Checks callers' controls against the operator's options. The scheduler's thread calls it.

    It raises nothing. A control that is wrong or not allowed is ignored and added to `counts`, and
    each reason is logged once. The log has none of a caller's text.
    """

    def __init__(self, options: Mapping[str, Any], counts: Counter[str]) -> None:
        self._allows_keep: bool = options.get("allow_keep", False)
        self._max_ttl_s: float | None = options.get("max_ttl_s")
        self._counts = counts
        self._logged: set[str] = set()

    def read(self, request: Any) -> Controls:
        parameters, salt = request.kv_transfer_params, request.cache_salt
        given = parameters.get("gpucache") if isinstance(parameters, dict) else None
        if given is None and not salt:
            return _USUAL
        asked = {} if given is None else self._usable(given)
        keep = asked.get("keep", False)
        ttl_s = self._max_ttl_s if keep or "ttl_s" in asked else None
        if ttl_s is not None:
            ttl_s = min(ttl_s, asked.get("ttl_s", ttl_s))
        label = salt[:MAX_LABEL_CHARS] if salt and isinstance(salt, str) else None
        terms = SaveTerms(label, ttl_s, keep)
        return Controls(asked.get("save", True), asked.get("load", True), terms)

    def _usable(self, given: object) -> dict[str, Any]:
        if not isinstance(given, dict):
            self._ignore("kv_transfer_params.gpucache must be an object")
            return {}
        usable = {name: given[name] for name in (*_SWITCHES, "ttl_s") if name in given}
        if len(usable) < len(given):
            self._ignore("the only controls are save, load, ttl_s and keep")
        for name, value in list(usable.items()):
            if value is None:
                del usable[name]
            elif why := self._objection(name, value):
                del usable[name]
                self._ignore(why)
        return usable

    def _objection(self, name: str, value: Any) -> str | None:
        if name in _SWITCHES:
            if not isinstance(value, bool):
                return f"{name} must be true or false"
            if name == "keep" and value and not self._allows_keep:
                return "keep needs the connector's option allow_keep"
        elif type(value) not in (int, float) or not value > 0:
            return "ttl_s must be a number above 0"
        elif self._max_ttl_s is None:
            return "ttl_s needs the connector's option max_ttl_s"
        return None

    def _ignore(self, why: str) -> None:
        self._counts["ignored_controls"] += 1
        if why not in self._logged:
            self._logged.add(why)
            logging.getLogger("gpucache").warning("gpucache: ignored a request's control: %s", why)
