"""Reaches what vLLM gives a connector no hook for. The scheduler's thread runs it.

vLLM tells a connector neither of a plain reset nor of a call that could write to the weights, and
gives it no way to ask its workers a question. Its engine core has all three.
"""

import functools
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from vllm.v1.engine import core as vllm_core


class EngineCore:
    """The engine core that is making this connector. Only the scheduler's thread calls it.

    It refers to vLLM's object weakly, so that an engine that is deleted frees its memory.
    """

    def __init__(self, core: Any, options: Mapping[str, Any]) -> None:
        self._core = weakref.proxy(core)
        self._options = options
        self._ref = weakref.ref(core)
        # Such an engine steps only inside its program's calls, and that program has its tensors.
        self.is_in_callers_process = not isinstance(core, vllm_core.EngineCoreProc)

    @classmethod
    def find(cls, options: Mapping[str, Any]) -> Self | None:
        """Looks among the callers. A program that drives vLLM's scheduler by itself has none."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_constructor = frame.f_code.co_name == "__init__"
            if is_constructor and isinstance(frame.f_locals.get("self"), vllm_core.EngineCore):
                return cls(frame.f_locals["self"], options)
        return None

    @property
    def is_paused(self) -> bool:
        """Whether the engine is paused or asleep, so that its weights may be gone."""
        return bool(self._core.is_sleeping())

    @property
    def event_publisher(self) -> Any:
        """vLLM makes it after the connector. Any thread may publish."""
        return self._core.scheduler.kv_event_publisher

    def call_workers(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Runs one of execution/calls.py after the steps under way, and waits for every rank."""
        executor = self._core.model_executor
        return list(executor.collective_rpc(function, args=(self._options, *arguments)))

    def reset_encoder_cache(self) -> None:
        self._core.reset_encoder_cache()

    def intercept(self, name: str, handler: Callable[..., Any]) -> None:
        intercept(self._ref(), name, handler)


def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Has the bound method `handler` called in place of `owner`'s method, while its object lives.

    It gets the usual method and then the arguments.
    """
    earlier, function = vars(owner).get(name), getattr(type(owner), name)
    weak_owner, weak_handler = weakref.ref(owner), weakref.WeakMethod(handler)

    def call(*args: Any, **kwargs: Any) -> Any:
        usual, handle = earlier or functools.partial(function, weak_owner()), weak_handler()
        return handle(usual, *args, **kwargs) if handle else usual(*args, **kwargs)

    # vLLM converts the arguments of a remote call by its signature.
    call.__signature__ = inspect.signature(getattr(owner, name))  # type: ignore[attr-defined]
    setattr(owner, name, call)
