"""Notices changes of weights, which vLLM does not tell a connector. A worker's thread runs it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

# Each method of vLLM's worker maps to a test of whether a call's arguments change the weights.
_WATCHED_METHODS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        ["reload_weights", "reset_weights", "update_weights", "finish_weight_update"],
        lambda *_, **__: True,
    ),
    "add_lora": lambda _, lora_request: lora_request.load_inplace,
}


class Watcher(Protocol):
    def before_weights_change(self) -> None: ...


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch_weights(worker_class: type, watcher: Watcher) -> None:
    """Tells `watcher` before each change of weights in this process, for as long as it lives.

    vLLM calls its workers' methods by name, so wrappers on their class see every call.
    """
    _wrap_once(worker_class)
    _watchers.add(watcher)


@functools.cache
def _wrap_once(worker_class: type) -> None:
    for name, changes in _WATCHED_METHODS.items():
        if method := getattr(worker_class, name, None):
            setattr(worker_class, name, _announced(method, changes))


def _announced(method: Callable[..., Any], changes: Callable[..., bool]) -> Callable[..., Any]:
    @functools.wraps(method)
    def announce_and_call(*args: Any, **kwargs: Any) -> Any:
        if changes(*args, **kwargs):
            for watcher in _watchers:
                watcher.before_weights_change()
        return method(*args, **kwargs)

    return announce_and_call
