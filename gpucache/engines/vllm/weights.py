"""Notices when vLLM changes its weights, of which it tells no connector. The worker's thread."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

# Methods of vLLM's worker, and whether a call with these arguments changes weights.
_CHANGERS: dict[str, Callable[..., bool]] = {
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
    """vLLM calls its workers' methods by name, so a wrapper on their class sees every call."""
    _wrap_once(worker_class)
    _watchers.add(watcher)


@functools.cache
def _wrap_once(worker_class: type) -> None:
    for name, changes in _CHANGERS.items():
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
