"""Sleep and wake. On a CPU, vLLM makes all the calls of a sleep but frees no memory."""

import functools

import pytest
from altering import zeroed
from engine import BLOCK, prompt
from processes import ON_GPU

ARGUMENTS = {"enable_sleep_mode": ON_GPU, "core_process": True}
ARCHITECTURES = ["llama", pytest.param("lfm2", marks=pytest.mark.release)]


def sleep_and_wake(engine, level):
    engine.call("sleep", level)
    if level == 1:
        engine.call("wake_up")
    else:
        engine.call("wake_up", ["weights"])
        engine.call("collective_rpc", "reload_weights")
        engine.call("wake_up", ["kv_cache"])


def ignore_other_engines_memory(_):
    """vLLM raises if the whole GPU has less free memory after a sleep than before it."""
    import torch

    torch.accelerator.get_memory_info = functools.cache(torch.accelerator.get_memory_info)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_engine_that_has_slept_shares_blocks_both_ways(
    start_engine, cache, models, architecture, level
):
    before, after = (prompt(f"{when} sleep {level}", 4 * BLOCK + 2) for when in ("before", "after"))
    with start_engine(models(architecture), **ARGUMENTS) as engine:
        if ON_GPU:
            engine.call("collective_rpc", ignore_other_engines_memory)
        engine.generate(before)
        own, saves = engine.generate(before), engine.take_saves()
        sleep_and_wake(engine, level)
        got = engine.generate(before)
        assert (got, got.loaded_tokens) == (own, 4 * BLOCK)
        with zeroed(cache, saves):
            assert engine.ask(before).tokens != own.tokens
        engine.generate(after)
        own = engine.generate(after)
    got = start_engine(models(architecture), **ARGUMENTS).generate(after)
    assert (got, got.loaded_tokens) == (own, 4 * BLOCK)
