"""The process that runs one cache's engine, and what it and the coordinator tell each other.

    child -> Model          coordinator -> Start
    child -> Ready          coordinator -> an order: MeasureLink, Measure or Sample
    child -> its result     coordinator -> the next order, and so on

The child is idle between two orders, and ends when the coordinator closes the pipe.
It may send `Failed` in place of any message of its own.
"""

import asyncio
import contextlib
import gc
import os
import random
import tempfile
import traceback
from collections.abc import AsyncIterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import gil
from .caches import CACHES, Cache
from .check import Finding, check_loads
from .engine import Engine
from .figures import Figures, measure
from .lmcache_server import LmcacheServer
from .model import Model, ModelChoice, describe
from .rows import ROWS, FirstToken
from .server import Members, Server
from .sizes import Sizes

_SAMPLED_REPEATS = 2  # with one more, the chats would begin anew
_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order of nvidia-smi
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True, slots=True)
class Start:
    sizes: Sizes
    rows: list[str]
    always_load: bool = False


@dataclass(frozen=True, slots=True)
class Ready:
    """The engine is warm, checked and idle."""

    block_tokens: int
    findings: list[Finding]
    reset_s: float


@dataclass(frozen=True, slots=True)
class MeasureLink:
    """Asks for the `Rates` of the link to the server. It comes before any row."""


@dataclass(frozen=True, slots=True)
class Measure:
    """Asks for the `Figures` of one more repeat of a row."""

    row: str


@dataclass(frozen=True, slots=True)
class Sample:
    """Asks for a `Profile` of a row. The row is run anew, and its figures are not used."""

    row: str


@dataclass(frozen=True, slots=True)
class Failed:
    why: str


def main(pipe: Connection, name: str, choice: ModelChoice, scratch: Path) -> None:
    """`scratch` is this child's own directory, which the coordinator removes."""
    cache = CACHES[name]
    os.environ.update({**_ENVIRONMENT, **os.environ, **cache.environment, "TMPDIR": str(scratch)})
    tempfile.tempdir = None
    try:
        # vLLM is imported here, while the machine has nothing to measure.
        pipe.send(model := describe(choice, scratch))
        start: Start = pipe.recv()
        cache = cache.always_loading() if start.always_load else cache
        asyncio.run(_serve(pipe, start, cache, model, choice.arguments(scratch)))
    except (EOFError, BrokenPipeError):
        pass  # The coordinator has no more use for this child.
    except Exception as error:  # noqa: BLE001 - the coordinator records it and goes on
        traceback.print_exc()
        pipe.send(Failed(f"{type(error).__name__}: {error}"))


async def _serve(
    pipe: Connection, start: Start, cache: Cache, model: Model, model_arguments: dict
) -> None:
    sizes, server = start.sizes, None
    options: list[dict[str, Any]] = [{}] * cache.engines
    with contextlib.ExitStack() as stack:
        if cache.has_server:
            server = (Members if cache.has_members else Server)(cache, sizes)
            options = stack.enter_context(contextlib.closing(server)).options
        elif cache.has_lmcache_server:
            peer = LmcacheServer(sizes.host_bytes)
            options = [stack.enter_context(contextlib.closing(peer)).options]
        engine = await Engine.start(model_arguments, cache, model, sizes, server, options)
        stack.callback(engine.close)
        if server:
            server.await_memory()
        for number in range(cache.engines):
            await _warm_up(engine, random.Random(f"warm-up {number}"))
            engine.switch()
        lengths = [row.tokens for row in map(ROWS.get, start.rows) if isinstance(row, FirstToken)]
        findings = await check_loads(engine, lengths) if cache.connector else []
        reset_s = await engine.time_reset()
        if server:
            server.take_traffic()  # No row is credited with what came before it.
        gc.collect()
        gc.freeze()  # as vLLM's API server does, or a collection would pause every stream
        pipe.send(Ready(engine.block_tokens, findings, reset_s))

        await _follow_orders(pipe, engine)


async def _follow_orders(pipe: Connection, engine: Engine) -> None:
    begun: dict[str, AsyncIterator[Figures]] = {}
    while True:
        match await asyncio.to_thread(pipe.recv):
            case MeasureLink():
                assert engine.server and engine.server.link
                pipe.send(engine.server.link.measure())
            case Measure(row):
                if row not in begun:
                    await engine.forget()
                    begun[row] = ROWS[row].repeats(engine, random.Random(row))
                pipe.send(await anext(begun[row]))
            case Sample(row):
                pipe.send(await _sample(engine, row))


async def _sample(engine: Engine, row: str) -> gil.Profile:
    repeats = ROWS[row].repeats(engine, random.Random(f"sampled {row}"))

    async def work() -> None:
        for _ in range(_SAMPLED_REPEATS):
            await anext(repeats)

    await engine.forget()
    await anext(repeats)  # The first repeat includes the row's opening, which is not timed either.
    return await gil.sample(engine.process_id(), work)


async def _warm_up(engine: Engine, draw: random.Random) -> None:
    """Kernels are compiled at their first use, some of them for each size of batch."""
    count = engine.sizes.scaled(128)
    prompts = [engine.random_tokens(draw, 160) for _ in range(count)]
    await measure(engine, prompts, 8, count)
