"""Asks a server to suspend or resume, and polls its status until it has. Any thread may call."""

import json
import time
from typing import Any

from gpucache.errors import InvalidArgument, Unavailable
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.wire import messages

DEFAULT_TIMEOUT_S = 60
MAX_TIMEOUT_S = 3600
_GRACE_S = 70.0  # After a timeout, the server may need this long to undo its work.
_POLL_S = 0.01


def suspend(shards: ShardedClient, timeout_s: float, checkpoint: bool) -> dict[str, Any]:
    """Return the server's status once it is suspended."""
    request = messages.Suspend(_milliseconds(timeout_s), bool(checkpoint))
    return _request_and_wait(shards, request, "suspended")


def resume(shards: ShardedClient, timeout_s: float) -> dict[str, Any]:
    """Return the server's status once it is serving."""
    return _request_and_wait(shards, messages.Resume(_milliseconds(timeout_s)), "serving")


def _request_and_wait(
    shards: ShardedClient, request: messages.Suspend | messages.Resume, wanted: str
) -> dict[str, Any]:
    began, verb = time.monotonic(), type(request).__name__.lower()
    report: dict[str, Any] = json.loads(shards.operate(request, messages.Report).json)
    while (phase := report["suspension"]["phase"]) in ("suspending", "resuming"):
        if (waited_s := time.monotonic() - began) > request.timeout_ms / 1000 + _GRACE_S:
            raise Unavailable(f"the server is still {phase}; its GPU may hang: see nvidia-smi")
        time.sleep(max(_POLL_S, waited_s / 50))
        report = json.loads(shards.operate(messages.Status(), messages.Report).json)
    if phase != wanted or (wanted == "suspended" and report["suspension"]["failure"]):
        why = report["suspension"]["failure"] or "another request came between; try again"
        raise Unavailable(f"cannot {verb}, and the GPU tier is {phase}: {why}")
    return report


def _milliseconds(timeout_s: float) -> int:
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s <= MAX_TIMEOUT_S:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {MAX_TIMEOUT_S} seconds, not {timeout_s!r:.60}"
        )
    return int(timeout_s * 1000)
