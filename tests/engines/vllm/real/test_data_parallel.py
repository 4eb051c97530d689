"""Two data-parallel engines, each with half of the experts, name their weights together."""

import asyncio

import pytest
from engine import ARGUMENTS, BLOCK, prompt, transfer_config
from processes import ON_GPU, Process

pytestmark = [pytest.mark.release, pytest.mark.skipif(ON_GPU, reason="it would need two GPUs")]


def add_collectives():
    """vLLM's CPU build lacks the two that its experts use between data-parallel engines."""
    import torch
    from vllm.distributed.parallel_state import GroupCoordinator

    def all_gatherv(group, tensors, dim=0, sizes=None):
        if not isinstance(tensors, torch.Tensor):
            return [all_gatherv(group, each) for each in tensors]
        parts = [None] * group.world_size
        torch.distributed.all_gather_object(parts, tensors.clone(), group.cpu_group)
        return torch.cat(parts)

    def reduce_scatterv(group, tensor, dim=-1, sizes=None):
        total = tensor.float().clone()
        torch.distributed.all_reduce(total, group=group.cpu_group)
        parts = total.split(list(sizes)) if sizes else total.chunk(group.world_size)
        return parts[group.rank_in_group].to(tensor.dtype)

    GroupCoordinator.all_gatherv, GroupCoordinator.reduce_scatterv = all_gatherv, reduce_scatterv


def cached_tokens(model, transfer):
    """Of one prompt, on the first engine and then on the second, and on both after a reset."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.config import KVTransferConfig
    from vllm.v1.engine.async_llm import AsyncLLM

    async def ask(llm, rank):
        sampling = SamplingParams(max_tokens=2, temperature=0, detokenize=False)
        request = {"prompt_token_ids": prompt("data parallel")}
        outputs = llm.generate(request, sampling, "request", data_parallel_rank=rank)
        cached = [each.num_cached_tokens async for each in outputs][-1]
        await llm.pause_generation(mode="wait", clear_cache=False)  # The saves have ended then.
        await llm.resume_generation()
        return cached

    async def run():
        arguments = ARGUMENTS | {"model": model, "dtype": "bfloat16", "data_parallel_size": 2}
        config = KVTransferConfig(**transfer)
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments, kv_transfer_config=config))
        before = [await ask(llm, rank) for rank in (0, 1)]
        assert await llm.reset_prefix_cache()
        after = [await ask(llm, rank) for rank in (0, 1)]
        llm.shutdown()
        return before + after

    add_collectives()
    return asyncio.run(run())


def test_each_hits_what_the_other_saved_also_after_a_reset(models, cache):
    with Process({"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as process:
        hits = process.run(cached_tokens, str(models("qwen3_moe")), transfer_config(cache))
    assert hits == [0, 4 * BLOCK, 4 * BLOCK, 4 * BLOCK]
