"""Time to first token in real vLLM: cold, warm, and while saving with nothing to hit.

    .venv-vllm/bin/python benchmarks/vllm_first_token.py [--tokens 2048] [-- VLLM FLAGS]

Two engines, one with the connector and one without, take turns at the same fresh prompts. It prints
one JSON object. The cost of saving is the median ratio of those pairs, with its quartiles.
"""

import argparse
import json
import random
import statistics
import time

from vllm_server import MODEL, Vllm, answer

from gpucache.testing import EmbeddedServer

CPU_FLAGS = ["--enforce-eager", "--dtype=float32"]
SETTLE_S = 0.3  # so that one engine's save is not charged to the other engine


def first_token(engine: Vllm, prompt: list[int], *, hits: bool) -> tuple[float, list[int]]:
    time.sleep(SETTLE_S)
    started = time.perf_counter()
    events = engine.stream(prompt, 1)
    first = next(events)
    took_s = time.perf_counter() - started
    got = answer(iter([first, *events]))
    if not (got.cached_tokens > len(prompt) * 0.8 if hits else got.cached_tokens == 0):
        raise RuntimeError(f"{got.cached_tokens} of {len(prompt)} tokens were cached")
    return took_s, got.tokens


def one_round(plain: Vllm, connected: Vllm, tokens: int, number: int) -> dict[str, float]:
    prompt = random.Random(number).choices(range(100, 30_000), k=tokens)
    turns = [("cold", plain), ("saving", connected)][:: 1 if number % 2 else -1]
    took_s = {name: first_token(engine, prompt, hits=False)[0] for name, engine in turns}
    took_s["own_cache"], right = first_token(plain, prompt, hits=True)
    connected.forget()
    took_s["warm"], got = first_token(connected, prompt, hits=True)
    if got != right:
        raise RuntimeError(f"the token is {got} from gpucache and {right} from vLLM's own cache")
    return took_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=2048, help="before the question's 16")
    parser.add_argument("--seconds", type=float, default=150, help="of rounds, after the start")
    parser.add_argument("--host-memory", default="2GiB")
    parser.add_argument("flags", nargs="*", default=CPU_FLAGS, help="for `vllm serve`")
    options = parser.parse_args()
    tokens = options.tokens + 16
    flags = [f"--max-model-len={tokens + 16}", *options.flags]
    with (
        EmbeddedServer(options.host_memory) as cache,
        Vllm(None, flags, options.model) as plain,
        Vllm(cache, flags, options.model) as connected,
    ):
        one_round(plain.wait(), connected.wait(), tokens, 0)  # warms both up
        rounds, stop_at = [], time.monotonic() + options.seconds
        while len(rounds) < 2 or time.monotonic() < stop_at:
            rounds.append(one_round(plain, connected, tokens, len(rounds) + 1))
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    costs = [100 * (each["saving"] / each["cold"] - 1) for each in rounds]
    low, cost, high = (round(each, 1) for each in statistics.quantiles(costs, method="inclusive"))
    report = {
        "model": options.model,
        "prompt_tokens": tokens,
        "rounds": len(rounds),
        **{f"{name}_ms": round(1000 * took_s, 1) for name, took_s in medians.items()},
        "cold_over_warm": round(medians["cold"] / medians["warm"], 1),
        "saving_cost_percent": cost,
        "saving_cost_quartiles": [low, high],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
