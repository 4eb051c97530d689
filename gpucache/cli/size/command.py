"""`gpucache size` prints a model's bytes a token, and what they mean for a memory and a link."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from gpucache.base import argtypes
from gpucache.base.sizes import format_size
from gpucache.cli import arguments
from gpucache.cli.size.layers import VALUE_BYTES, Layer, kv_dtype_of, layers_of
from gpucache.cli.size.model_config import MissingField, find_config, read_config
from gpucache.cli.size.prefill import operations_per_token
from gpucache.errors import ConfigError, InvalidArgument

GPU_OPERATIONS_PER_S = 500e12  # about what an H200 reaches in the prefill of a dense model


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, its directory, or a name on Hugging Face")
    add("--memory", type=argtypes.size, default="64GiB", metavar="SIZE", help="default: 64GiB")
    add(
        "--kv-dtype",
        choices=["auto", *VALUE_BYTES],
        default="auto",
        help="that of the engine's KV; default: auto, which is the config's",
    )
    add(
        "--prompt-tokens",
        type=argtypes.count(1, 1 << 24),
        default=8192,
        metavar="N",
        help="the length of a usual prompt; default: %(default)s",
    )
    speed = parser.add_mutually_exclusive_group().add_argument
    speed(
        "--gpus",
        type=argtypes.count(1, 1024),
        default=1,
        metavar="N",
        help="the GPUs of one engine, to estimate its prefill from; default: 1",
    )
    speed(
        "--prefill-rate",
        type=argtypes.count(1, 10**9),
        metavar="N",
        help="the tokens a second that the engine's prefill was measured at",
    )
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    if not options.model:
        raise InvalidArgument("the model's name is empty")
    path = find_config(options.model)
    try:
        config = read_config(path)
        kv_dtype = kv_dtype_of(config) if options.kv_dtype == "auto" else options.kv_dtype
        layers = layers_of(config, kv_dtype)
        report = {"model_type": config.model_type, "kv_dtype": kv_dtype, **_report(layers, options)}
    except ConfigError as mistake:
        raise ConfigError(f"{options.model}: {mistake}") from None
    print(json.dumps(report) if options.json else "\n".join(_in_words(report, layers, options)))


def _report(layers: Sequence[Layer], options: argparse.Namespace) -> dict[str, Any]:
    tokens = options.prompt_tokens
    attentions = [each.attention for each in layers if each.attention]
    state_bytes = sum(each.recurrence.state_bytes for each in layers if each.recurrence)
    # A model of windows alone has every block stored, and any other only its windows' last ones.
    windows = [(each.token_bytes, each.window) for each in attentions if each.window]
    if len(windows) == len(attentions) and not state_bytes:
        windows = []
    window_token_bytes = sum(size_bytes for size_bytes, _ in windows)
    token_bytes = sum(each.token_bytes for each in attentions) - window_token_bytes
    window_bytes = sum(size_bytes * min(window, tokens) for size_bytes, window in windows)
    if not (prompt_bytes := tokens * token_bytes + window_bytes + state_bytes):
        raise ConfigError("none of its layers caches anything")
    rate = options.prefill_rate or _estimated_rate(layers, tokens, options.gpus)
    return {
        "bytes_per_token": token_bytes,
        "window_bytes_per_token": window_token_bytes,
        "window_bytes": window_bytes,
        "state_bytes": state_bytes,
        "prompt_tokens": tokens,
        "prompt_bytes": prompt_bytes,
        "memory_bytes": options.memory,
        "memory_tokens": options.memory * tokens // prompt_bytes,
        "prefill_tokens_per_s": rate,
        "break_even_bytes_per_s": rate and prompt_bytes * rate // tokens,
    }


def _estimated_rate(layers: Sequence[Layer], prompt_tokens: int, gpus: int) -> int | None:
    try:
        operations = operations_per_token(layers, prompt_tokens)
    except MissingField:
        return None
    return max(1, round(gpus * GPU_OPERATIONS_PER_S / operations))


def _in_words(
    report: dict[str, Any], layers: Sequence[Layer], options: argparse.Namespace
) -> Iterator[str]:
    def size(name: str) -> str:
        return format_size(report[f"{name}_bytes"])

    yield f"model     {report['model_type']}, with KV in {report['kv_dtype']}"
    for kind, count in Counter(kind for each in layers for kind in _kinds(each)).items():
        yield f"layers    {count} with {kind}"
    yield f"token     {report['bytes_per_token']:,} bytes"
    prompt = f"prompt    {size('prompt')} for {report['prompt_tokens']:,} tokens"
    parts = {"window": "windows", "state": "recurrent state"}
    ends = [f"{size(name)} of {words}" for name, words in parts.items() if report[f"{name}_bytes"]]
    yield f"{prompt}, with {' and '.join(ends)} at its end" if ends else prompt
    tokens, prompts = report["memory_tokens"], report["memory_bytes"] // report["prompt_bytes"]
    yield f"memory    {size('memory')} holds {tokens:,} tokens, or {prompts:,} prompts"
    if (rate := report["prefill_tokens_per_s"]) is None:
        yield "link      the config does not show the work of prefill; give --prefill-rate"
        return
    gpus = f", estimated for {options.gpus} H200" if options.prefill_rate is None else ""
    yield f"prefill   {rate:,} tokens a second{gpus}"
    speed = report["break_even_bytes_per_s"] / 1e9
    yield f"link      loading pays from {speed:,.2f} GB/s, which is {8 * speed:,.1f} Gbit/s"


def _kinds(layer: Layer) -> Iterator[str]:
    if attention := layer.attention:
        kind = attention.kind if attention.token_bytes else "the KV of an earlier layer"
        yield f"{kind}, over {attention.window:,} tokens" if attention.window else kind
    if layer.recurrence:
        yield layer.recurrence.kind
