"""Many chats at once in an engine with so few pages that it preempts, and reuses pages at once."""

import pytest
from engine import BLOCK, prompt
from processes import ON_GPU

CHATS, ANSWER_TOKENS, ROUNDING = 6, 2 * BLOCK + 8, 1e-3

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(ON_GPU, reason="in bfloat16, another batch gives another answer"),
]


@pytest.mark.parametrize(
    ("architecture", "pages"), [("llama", 14), ("gemma3", 32), ("nemotron_h", 21)]
)
def test_what_a_busy_engine_saves_gives_the_answers_of_an_engine_without_a_cache(
    start_engine, models, architecture, pages
):
    model, system = models(architecture), prompt("system", 2 * BLOCK + 3)
    small = {"num_gpu_blocks_override": pages, "max_model_len": 9 * BLOCK, "core_process": True}
    with start_engine(model, **small) as busy:
        for attempt in range(10):  # When lookups end decides which requests run together.
            prompts = [system + prompt(f"{attempt} {n}", 20 + 7 * n) for n in range(CHATS)]
            first = busy.generate_together(prompts, ANSWER_TOKENS)
            if busy.metric("vllm:num_preemptions"):
                break
        else:
            pytest.fail("the engine never ran out of pages")
    turns = [
        [*tokens, *answer.tokens, *prompt("more", 5)]
        for tokens, answer in zip(prompts, first, strict=True)
    ]
    with start_engine(model, **small) as fresh:
        second = fresh.generate_together(turns, ANSWER_TOKENS)
        assert fresh.metric("vllm:external_prefix_cache_hits") > len(system)
    uncached = start_engine(model, cache=None, enable_prefix_caching=False)
    expected = uncached.generate_together(prompts + turns, ANSWER_TOKENS)
    for got, right in zip(first + second, expected, strict=True):
        assert got.is_near(right, ROUNDING), (got, right)
