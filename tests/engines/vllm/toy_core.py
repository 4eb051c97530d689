"""vLLM's engine core around the toy's ranks, with only what resets and calls to workers need."""

from toy_rank import sent
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.structured_output import StructuredOutputManager


class ToyExecutor:
    def __init__(self, ranks):
        self.ranks, self.is_sleeping, self.calls = ranks, False, []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        assert not self.is_sleeping, "a sleeping worker's weights are not mapped"
        self.calls.append(getattr(method, "__name__", method))
        workers = [rank.worker for rank in self.ranks]
        if isinstance(method, str):
            return [getattr(worker, method)(*args) for worker in workers]
        return [sent(method(worker, *sent(args))) for worker in workers]

    def add_lora(self, lora_request):
        return self.collective_rpc("add_lora", args=(lora_request,))


class NoCore:
    """A program that drives vLLM's scheduler by itself."""

    def __init__(self, config, plan, ranks, **sizes):
        self.model_executor = ToyExecutor(ranks)
        kind = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
        self.scheduler = kind(config, plan, StructuredOutputManager(config), **sizes)


class CoreInCallersProcess(NoCore, EngineCore):
    pass


class CoreProcess(NoCore, EngineCoreProc):
    pass
