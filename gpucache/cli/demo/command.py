"""`gpucache demo` runs two engine processes one after the other, and compares their outcomes."""

import argparse
import contextlib
import functools
import gc
import importlib
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from types import ModuleType
from typing import Any

from gpucache.base import argtypes
from gpucache.cli import arguments
from gpucache.cli.demo.outcome import Outcome
from gpucache.errors import Error, Unavailable
from gpucache.measuring.model_plan import ModelPlan
from gpucache.testing import EmbeddedServer

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPARE_ROOM_BYTES = 128 << 20
_INSTALL = 'in the gpucache checkout, run: pip install ".[demo]"'


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default=_DEFAULT_MODEL,
        help="a Hugging Face name or a directory; random:llama-3-8b and random:tiny have seeded "
        "random weights and need no network (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=argtypes.count(64, 1 << 20),
        metavar="N",
        help="the prompt's length (default: 2048 on a CPU, 8000 on a GPU)",
    )
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    def say(line: str) -> None:
        if not options.json:
            print(line, flush=True)

    if missing := [
        name for name in ("torch", "transformers") if not importlib.util.find_spec(name)
    ]:
        raise Unavailable(f"the demo needs {' and '.join(missing)}; {_INSTALL}")
    say(f"Loading {options.model!r}; a model that is not on disk yet is downloaded first.")
    with contextlib.ExitStack() as servers:
        with _engine_process() as first:
            plan: ModelPlan = first("prepare", options.model, options.tokens)
            # The server must hold the prompt's KV, and that of a warm-up of the same length.
            server = servers.enter_context(EmbeddedServer(2 * plan.kv_bytes + _SPARE_ROOM_BYTES))
            say(f"A prompt of {len(plan.prompt):,} tokens, in {plan.dtype} on {plan.device_name}.")
            computed: Outcome = first("compute", plan, server.address, server.credentials)
        say(f"Process 1 computed and saved its KV: first token in {_ms(computed)}")
        with _engine_process() as second:
            restored: Outcome = second("restore", plan, server.address, server.credentials)
    report = _report(plan, computed, restored)
    say(
        f"Process 2 restored {restored.restored_tokens:,} tokens: first token in {_ms(restored)} "
        f"({report['speedup']:.1f}x as fast)"
    )
    say(f"It went on: {restored.text or restored.tokens!r}")
    if options.json:
        print(json.dumps(report))
    _check(plan, computed, restored)
    say("The restored KV is bit-equal to the saved KV.")
    say(f"All {len(restored.tokens)} tokens equal those of a run that kept the KV in place.")


def _ms(outcome: Outcome) -> str:
    return f"{1000 * outcome.first_token_s:,.0f} ms"


def _report(plan: ModelPlan, computed: Outcome, restored: Outcome) -> dict[str, Any]:
    return {
        "model": plan.model,
        "device": plan.device_name,
        "dtype": plan.dtype,
        "pids": [computed.pid, restored.pid],
        "prompt_tokens": len(plan.prompt),
        "restored_tokens": restored.restored_tokens,
        "computed_first_token_s": computed.first_token_s,
        "restored_first_token_s": restored.first_token_s,
        "speedup": computed.first_token_s / restored.first_token_s,
        "kv_equal": restored.prefix_digest == computed.prefix_digest,
        "tokens_equal": restored.tokens == computed.tokens,
        "tokens": restored.tokens,
        "text": restored.text,
    }


def _check(plan: ModelPlan, computed: Outcome, restored: Outcome) -> None:
    if restored.restored_tokens != plan.prefix_tokens:
        raise Error(f"{restored.restored_tokens} of {plan.prefix_tokens} tokens were restored")
    if restored.prefix_digest != computed.prefix_digest:
        raise Error("the restored KV differs from the saved KV")
    if restored.tokens != computed.tokens:
        raise Error(f"the tokens differ: {restored.tokens} restored, {computed.tokens} in place")


@contextlib.contextmanager
def _engine_process() -> Iterator[Callable[..., Any]]:
    """Starts a new process, and yields a function that runs a step of `engine` there by name."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _set_up_engine_process) as process:
        try:
            yield lambda step, *values: process.submit(_step, step, *values).result()
        except BrokenProcessPool:
            raise Unavailable(
                "the model's process died; if memory ran out, give fewer --tokens or a smaller "
                "--model"
            ) from None


def _set_up_engine_process() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    # Spinning threads make torch many times slower as soon as anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout = sys.stderr  # What a library prints must not get into the output of --json.
    threading.Thread(target=end_with_parent, daemon=True).start()


def _step(name: str, *values: object) -> object:
    return getattr(_import_engine(), name)(*values)


@functools.cache
def _import_engine() -> ModuleType:
    """Only an engine process imports the steps, so the parent never loads torch or holds a GPU."""
    # torch and transformers make many objects that live for ever. Without this, the collector
    # walks them again and again during the import, and once more at exit.
    gc.disable()
    try:
        return importlib.import_module("gpucache.cli.demo.engine")
    except ImportError as error:
        raise Unavailable(f"cannot import {error.name} ({error!s:.200}); {_INSTALL}") from None
    finally:
        gc.freeze()
        gc.enable()
