"""Notices updates of weights, which vLLM does not tell a connector. A worker's thread runs it.

The scheduler hears of most updates first (scheduling/engine_core.py). This covers a program that
calls a worker's methods without going through vLLM's engine core.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

_UPDATES = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")


class Watcher(Protocol):
    def before_update(self, adapter_id: int | None) -> None:
        """`adapter_id` is that of an adapter that is replaced, or None for the model's weights."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch_updates(worker_class: type, watcher: Watcher) -> None:
    """Tells `watcher` before each update in this process, for as long as it lives.

    vLLM calls its workers' methods by name, so wrappers on their class see every call.
    """
    _wrap_once(worker_class)
    _watchers.add(watcher)


@functools.cache
def _wrap_once(worker_class: type) -> None:
    notices = dict.fromkeys(_UPDATES, _on_weights) | {"add_lora": _on_adapter}
    for name, notice in notices.items():
        if method := getattr(worker_class, name, None):  # A platform's worker may lack some.
            setattr(worker_class, name, _preceded(method, notice))


def _preceded(method: Callable[..., Any], notice: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def notice_and_call(*args: Any, **kwargs: Any) -> Any:
        notice(*args, **kwargs)
        return method(*args, **kwargs)

    return notice_and_call


def _on_weights(*_: Any, **__: Any) -> None:
    for watcher in _watchers:
        watcher.before_update(None)


def _on_adapter(_: Any, lora_request: Any) -> None:
    for watcher in _watchers if lora_request.load_inplace else ():
        watcher.before_update(lora_request.lora_int_id)
