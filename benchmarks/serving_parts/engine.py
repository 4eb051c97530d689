"""vLLM with one cache, as the rows and the check see it. A child's event loop."""

import asyncio
import itertools
import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .caches import Cache, transfer_config
from .model import Model
from .server import Members, Server
from .sizes import Sizes
from .worker import COMPUTED_TOKENS, NEGATES, STEPS, open_board

_QUIET_S = 0.03


@dataclass(frozen=True, slots=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]
    first_token_s: float
    gaps_s: list[float]  # before each later token


@dataclass(frozen=True, slots=True)
class _Instance:
    llm: Any
    board: memoryview
    process_id: int


class Engine:
    """vLLM's `AsyncLLM`, with no HTTP server in front of it, or two that take turns.

    One child's event loop calls it, and an exception from it ends that child.
    No method has a time limit: the coordinator ends a child that stays silent for too long.
    """

    def __init__(
        self,
        instances: list[_Instance],
        cache: Cache,
        model: Model,
        sizes: Sizes,
        server: Server | Members | None,
    ) -> None:
        self.cache = cache
        self.model = model
        self.sizes = sizes
        self.server = server
        self.block_tokens: int = instances[0].llm.vllm_config.cache_config.block_size
        self._instances, self._turn = instances, 0
        self._fetches_from = 0.0
        self._request_ids = map(str, itertools.count())

    @classmethod
    async def start(
        cls,
        model_arguments: Mapping[str, Any],
        cache: Cache,
        model: Model,
        sizes: Sizes,
        server: Server | Members | None,
        server_options: Sequence[Mapping[str, Any]],
    ) -> Self:
        """`server_options` has an entry for each engine."""
        from vllm import AsyncEngineArgs
        from vllm.config import KVTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = {
            "enable_prefix_caching": True,
            "max_num_batched_tokens": min(8192, sizes.request_tokens),
            "max_num_seqs": 128,
            "disable_log_stats": True,  # or only vLLM's own connectors would pay for statistics
            # With the KV's size given, vLLM only checks that this share of the GPU is free.
            "gpu_memory_utilization": 0.01,
            **model_arguments,
            "max_model_len": sizes.request_tokens,
            "kv_cache_memory_bytes": sizes.own_cache_bytes(cache),
            "worker_extension_cls": f"{__package__}.worker.BenchmarkWorker",
        }
        instances = []
        for options in server_options:
            if cache.connector:
                config = transfer_config(cache, sizes.host_bytes, options)
                arguments["kv_transfer_config"] = KVTransferConfig(**config)
            llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
            if model.is_random:
                await llm.collective_rpc("randomise_weights")
            with tempfile.NamedTemporaryFile() as file:
                board = open_board(file.name)
                (process_id,) = await llm.collective_rpc("start_counting", args=(file.name,))
            instances.append(_Instance(llm, board, process_id))
        return cls(instances, cache, model, sizes, server)

    @property
    def _llm(self) -> Any:
        return self._instances[self._turn].llm

    @property
    def _board(self) -> memoryview:
        return self._instances[self._turn].board

    def switch(self) -> None:
        """Sends all that follows to the other engine, if there are two."""
        self._turn = (self._turn + 1) % len(self._instances)

    def end_turn(self) -> None:
        """Does `switch`, and leaves every block on the other member only."""
        self.switch()
        if isinstance(self.server, Members):
            self._fetches_from = self.server.empty(self._turn)

    async def begin_turn(self) -> None:
        """A member that was emptied fetches nothing for a while."""
        await asyncio.sleep(self._fetches_from - time.monotonic())

    def random_tokens(self, draw: random.Random, count: int) -> list[int]:
        """Special tokens lie at the ends of a vocabulary, so the ends are left out."""
        margin = self.model.vocabulary // 10
        return draw.choices(range(margin, self.model.vocabulary - margin), k=count)

    async def ask(
        self, prompt: Sequence[int], new_tokens: int, *, logprobs: bool = False, salt: str = ""
    ) -> Answer:
        """A greedy completion of exactly `new_tokens`. Only prompts of equal salt share blocks."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            max_tokens=new_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            logprobs=0 if logprobs else None,
            output_kind=RequestOutputKind.DELTA,
        )
        request = {"type": "token", "prompt_token_ids": list(prompt)}
        if salt:
            request["cache_salt"] = salt
        tokens, values, waits_s = [], [], []
        last = time.perf_counter()
        async for output in self._llm.generate(request, sampling, next(self._request_ids)):
            now, (part,) = time.perf_counter(), output.outputs
            for index, token in enumerate(part.token_ids):
                tokens.append(token)
                waits_s.append(now - last)
                last = now
                if logprobs:
                    values.append(part.logprobs[index][token].logprob)
        return Answer(tokens, values, waits_s[0], waits_s[1:])

    async def settle(self) -> None:
        """Returns once the engine is idle. It keeps stepping while a save is under way."""
        # Some connectors start a request's last save only in the next step that computes.
        await self.ask([self.model.vocabulary // 2], 2)
        before, steps = None, self._board[STEPS]
        while steps != before:
            await asyncio.sleep(_QUIET_S)
            before, steps = steps, self._board[STEPS]

    async def forget(self, *, zero_pages: bool = False) -> None:
        """Empties vLLM's own cache, and leaves the connector's as it is."""
        await self.settle()
        while not await self._llm.reset_prefix_cache():
            await self.settle()
        if zero_pages:
            await self._llm.collective_rpc("zero_pages")

    def computed_tokens(self) -> int:
        """How many tokens have gone through the model so far."""
        return self._board[COMPUTED_TOKENS]

    def process_id(self) -> int:
        """The process that runs both vLLM's scheduler and its worker."""
        if self._llm.vllm_config.parallel_config.distributed_executor_backend != "uni":
            raise RuntimeError(
                "vLLM's scheduler and worker are two processes; with its build for CPUs, set "
                "VLLM_ENABLE_V1_MULTIPROCESSING=0"
            )
        return self._instances[self._turn].process_id

    def negate_embeddings(self) -> None:
        """From the next step on, until a second call. No connector hears of it."""
        self._board[NEGATES] ^= 1

    async def time_reset(self) -> float:
        """The seconds that a reset takes, in which our connector names the weights."""
        await self.settle()
        started = time.perf_counter()
        await self._llm.reset_prefix_cache()
        return time.perf_counter() - started

    def close(self) -> None:
        for each in self._instances:
            each.llm.shutdown()
