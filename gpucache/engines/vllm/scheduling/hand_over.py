"""Hands a prompt's KV from a prefill engine to a decode engine. The scheduler's thread runs it.

A proxy marks the prefill's request with `do_remote_decode` in its `kv_transfer_params`, and gives
those of the answer to the decode. The prefill answers before its saves have ended, so the answer
says how many tokens will be stored, and the decode looks them up until they are.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from gpucache import Client, connect

_TOKENS = "gpucache_tokens"
# The pause between two lookups is this share of the wait so far, and at least the first figure.
_LEAST_PAUSE_S, _PAUSE_SHARE = 0.002, 0.05


@dataclass(slots=True)
class Awaited:
    """The hand-over that a decode's request was promised."""

    tokens: int
    began_at: float | None = None  # when a lookup first found it incomplete
    faults: int = 0  # how many the client had counted by then


def awaited_by(request: Any) -> Awaited | None:
    """The parameters come from the caller, so whatever is not a number of tokens is ignored."""
    tokens = _parameter(request, _TOKENS)
    return Awaited(tokens) if type(tokens) is int and tokens > 0 else None


class HandOvers:
    """Both ends' rules. Only the scheduler's thread calls it.

    A decode that gives up loads what is there by then, and computes the rest.
    """

    def __init__(self, transfer: Any, client: Client, *, has_other_connectors: bool) -> None:
        self._is_alone = not has_other_connectors
        # Beside other connectors, the mark is for one of them, unless this one only saves.
        self._gives = transfer.is_kv_producer and (self._is_alone or not transfer.is_kv_consumer)
        usual_s = inspect.signature(connect).parameters["timeout"].default
        self._most_wait_s = transfer.kv_connector_extra_config.get("timeout", usual_s)
        self._client = client

    def gives(self, request: Any) -> bool:
        return bool(self._gives and _parameter(request, "do_remote_decode"))

    def parameters(self, tokens: int) -> dict[str, Any]:
        """`MultiConnector` raises if two connectors answer with the same key."""
        usual = {"do_remote_prefill": True, "do_remote_decode": False} if self._is_alone else {}
        return {**usual, _TOKENS: tokens}

    def pause_s(self, awaited: Awaited, now: float) -> float | None:
        """Call this while blocks are missing. Returns the pause between lookups, or None to stop.

        It stops at a fault too, since a server that is down is not worth the whole wait.
        """
        faults = sum(self._client.stats.faults.values())
        if awaited.began_at is None:
            awaited.began_at, awaited.faults = now, faults
        waited_s = now - awaited.began_at
        if waited_s >= self._most_wait_s or faults != awaited.faults:
            return None
        return max(_LEAST_PAUSE_S, _PAUSE_SHARE * waited_s)


def _parameter(request: Any, name: str) -> object:
    parameters = request.kv_transfer_params
    return parameters.get(name) if isinstance(parameters, dict) else None
