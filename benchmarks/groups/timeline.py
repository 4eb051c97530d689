"""Where a transfer's time goes: when it passes each milestone, in µs from the engine's call."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

from gpucache.client.paged_kv import PagedKV
from gpucache.client.pages.gpu_rounds import Completion
from gpucache.client.transfer import Mark
from gpucache.cuda.device import Device
from gpucache.measuring.pages import EnginePages, Start
from gpucache.measuring.rows import Row
from gpucache.transport.control.requests import Requests

# A milestone is the first or the last return from a method.
MILESTONES = {
    "request sent": (Requests, "ask", min),
    "page ids checked": (PagedKV, "_check", min),
    "stream marked": (Mark, "record", min),
    "engine awaited": (Mark, "wait", min),
    "answer read": (Requests, "_answer", min),
    "first kernel queued": (Device, "launch", min),
    "copies done": (Completion, "wait", max),
}


def timeline(work: str, pages: EnginePages, prepare: Callable[[], Start]) -> Row:
    stamps: dict[str, list[float]] = defaultdict(list)

    def stamping(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def stamped(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            stamps[name].append(time.perf_counter())
            return result

        return stamped

    samples = defaultdict(list)
    with contextlib.ExitStack() as patches:
        for name, (owner, method, _) in MILESTONES.items():
            stamped = stamping(name, getattr(owner, method))
            patches.enter_context(mock.patch.object(owner, method, stamped))
        for _ in range(pages.workload.rounds):
            start = prepare()
            time.sleep(0.003)  # The answer to the last release arrives meanwhile, and is not timed.
            stamps.clear()
            began = time.perf_counter()
            transfer = start()
            moments = {"call returned": time.perf_counter()}
            pages.finish(transfer)
            moments["result returned"] = time.perf_counter()
            moments |= {name: pick(stamps[name]) for name, (*_, pick) in MILESTONES.items()}
            for name, moment in moments.items():
                samples[name].append(1e6 * (moment - began))
    return Row(work, "µs", dict(sorted(samples.items(), key=lambda each: sum(each[1]))))
