"""A real vLLM engine in a fresh process, as a test sees it. The test's thread runs it.

Functions that are sent to the engine import in_process.py themselves, so that the test's own
process need not import vLLM.
"""

import json
import pkgutil
import random
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from processes import ON_GPU, Failed, Process

from gpucache.contract import decode

BLOCK, NEW_TOKENS = 32, 8
MANUAL = Path(__file__).parents[4] / "docs/vllm.md"
ARGUMENTS = {
    "enforce_eager": True,
    "dtype": "bfloat16" if ON_GPU else "float32",
    "block_size": BLOCK,
    "enable_prefix_caching": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,  # so that every prompt comes in chunks
    "kv_cache_memory_bytes": 32 << 20,
    # With the KV's size given, vLLM only checks that this share of the memory is free.
    "gpu_memory_utilization": 0.01,
}


class Refused(Failed):
    """The engine did not start. The text has the error and the log's end."""


@dataclass(frozen=True, slots=True)
class Answer:
    """Two answers are equal wherever their cached tokens came from."""

    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int  # from vLLM's own cache and from the connector
    loaded_tokens: int = field(default=0, compare=False)  # from the connector

    def is_near(self, other, rounding):
        """Whether the answers differ only as logprobs that are off by `rounding` would make them.

        Rounding can choose between two tokens of nearly equal logprobs. What follows them says
        nothing, so it is not compared.
        """
        pairs = zip(self.tokens, self.logprobs, other.tokens, other.logprobs, strict=True)
        for token, logprob, other_token, other_logprob in pairs:
            if not abs(logprob - other_logprob) <= rounding:
                return False
            if token != other_token:
                return rounding > 0
        return True


def prompt(seed, length=4 * BLOCK + 5):
    """Tokens that every tiny model has, and that are special in none."""
    return random.Random(seed).choices(range(100, 900), k=length)


def manuals_flag():
    return re.search(r"(--kv-transfer-config) '([^']+)'", MANUAL.read_text()).groups()


def transfer_config(cache, options=()):
    """The manual's flag, for an engine that takes every hit from `cache`."""
    found = {"address": cache.address, "credentials": str(cache.credentials), "timeout": 60}
    extra = {**found, "always_load": True, **dict(options)}
    return json.loads(manuals_flag()[1]) | {"kv_connector_extra_config": extra}


class Engine:
    """vLLM's `LLM` class, connected to `cache`, which is an `EmbeddedServer`.

    It runs when this returns, or else this raises `Refused`. It ends with its `with` block, or at
    `close`. With no `cache`, it has no connector. `options` go to `kv_connector_extra_config`,
    `transfer` to the rest of `kv_transfer_config`, and `arguments` to `LLM`. The scheduler runs in
    the same process unless `core_process` is true, which is what vLLM does by default.
    """

    def __init__(
        self,
        model,
        cache=None,
        *,
        options=(),
        transfer=(),
        environment=(),
        core_process=False,
        **arguments,
    ):
        self._record = tempfile.NamedTemporaryFile()  # noqa: SIM115 - lives as long as this object
        config = transfer_config(cache, options) | dict(transfer) if cache else None
        self._process = Process(
            {
                "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(core_process)),
                "RECORD_OF_SAVES": self._record.name,
                **dict(environment),
            }
        )
        arguments = {**ARGUMENTS, "model": str(model), "disable_log_stats": False, **arguments}
        try:
            self._run("start", config, arguments)
        except BaseException as error:
            self.close()
            if isinstance(error, Failed):
                raise Refused(*error.args) from None
            raise

    def generate(self, request, new_tokens=NEW_TOKENS, *, lora_request=None, **fields):
        """A greedy answer to a list of tokens. `fields` are those of vLLM's `TokensPrompt`.

        The connector's saves have ended when this returns.
        """
        requests, options = (
            [{"prompt_token_ids": request, **fields}],
            {"lora_request": lora_request},
        )
        (answer,), loaded_tokens = self._run("generate", requests, new_tokens, options)
        return Answer(*answer, loaded_tokens)

    def generate_together(self, prompts, new_tokens=NEW_TOKENS):
        """vLLM counts loaded tokens only in sum, so these answers have none."""
        requests = [{"prompt_token_ids": tokens} for tokens in prompts]
        return [Answer(*each) for each in self._run("generate", requests, new_tokens, {})[0]]

    def ask(self, *arguments, **keywords):
        """Does `generate` without the help of vLLM's own cache."""
        self.reset_own_cache()
        return self.generate(*arguments, **keywords)

    def reset_own_cache(self):
        """Empties vLLM's own cache. The connector does not hear of it."""
        assert self.in_core(_empty_block_pool)

    def call(self, method, *arguments, **keywords):
        """Calls a method of `LLM`, such as `sleep` or `collective_rpc`."""
        return self.with_llm(lambda llm: getattr(llm, method)(*arguments, **keywords))

    def apply_model(self, function):
        """Returns each worker's `function(model)`. vLLM's own method cannot send a lambda."""
        return self.call("collective_rpc", lambda worker: function(worker.get_model()))

    def with_llm(self, function):
        """Returns `function(llm)`, which runs in the engine's process."""
        return self._process.run(lambda: function(pkgutil.resolve_name("in_process:llm")))

    def in_core(self, function):
        """Returns `function(engine_core)`, which runs in the scheduler's process."""
        return self._run("in_core", function)

    def block_tokens(self):
        """vLLM enlarges the blocks of a model with recurrent state."""
        return self.in_core(lambda core: core.scheduler.block_size)

    def metric(self, name):
        return self._run("metric", name)

    def log(self):
        return self._process.log()

    def take_saves(self):
        """The keys of the saves that began since the last call, by contract."""
        saves = {}
        with open(self._record.name, "r+") as record:
            for contract, keys in map(json.loads, record):
                found = saves.setdefault(decode(bytes.fromhex(contract)), {})
                found.update(dict.fromkeys(map(bytes.fromhex, keys)))
            record.truncate(0)
        return {contract: list(keys) for contract, keys in saves.items() if keys}

    def close(self):
        self._process.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self, name, *arguments):
        return self._process.run(lambda: pkgutil.resolve_name(f"in_process:{name}")(*arguments))


def _empty_block_pool(core):
    return core.scheduler.kv_cache_manager.block_pool.reset_prefix_cache()
