"""What runs inside an engine's processes. The fork server imports it once, and with it vLLM.

Nothing that is imported here may start CUDA, because a fork could not use the GPU afterwards.
"""

import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle
from cpu_stand_ins import models as cpu_models
from processes import ON_GPU
from vllm import LLM, SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.model_executor.models import registry
from vllm.v1.engine.core import EngineCore

from gpucache import PagedKV
from gpucache.contract import encode

_IMPORTS_FOR_THE_CPU = [
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "transformers.modeling_utils",
]
# On a busy machine, these limits of the connector could turn a hit into a miss.
_TIME_LIMITS = [
    "gpucache.engines.vllm.scheduling.loads:LOOKUP_TIMEOUT_S",
    "gpucache.engines.vllm.execution.worker:SAVE_BACKLOG_S",
]

llm = None


def start(transfer_config, arguments):
    global llm
    _prepare()
    if not (ON_GPU or transfer_config):
        cpu_models.keep_own_cache_for_mla()
    config = transfer_config and KVTransferConfig(**transfer_config)
    llm = LLM(**arguments, kv_transfer_config=config)


def generate(prompts, new_tokens, options):
    """Returns the fields of each prompt's `Answer`, and the tokens that were loaded for all."""
    before = _loaded_tokens()
    sampling = SamplingParams(
        max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False, logprobs=0
    )
    answers = []
    for output in llm.generate(prompts, sampling, use_tqdm=False, **options):
        (completion,) = output.outputs
        tokens = list(completion.token_ids)
        values = [of[token].logprob for of, token in zip(completion.logprobs, tokens, strict=True)]
        answers.append((tokens, values, output.num_cached_tokens))
    settle()
    return answers, _loaded_tokens() - before


def settle():
    """Returns once the engine has no work left, so that every save has ended."""
    while in_core(lambda core: bool(core.scheduler.has_requests() or core.batch_queue)):
        if _has_core_process():
            time.sleep(0.005)
        else:
            llm.llm_engine.step()


def in_core(function):
    client = llm.llm_engine.engine_core
    if not _has_core_process():
        return function(client.engine_core)
    return cloudpickle.loads(client.call_utility("run_for_test", cloudpickle.dumps(function)))


def metric(name):
    return sum(each.value for each in llm.get_metrics() if each.name == name)


def _has_core_process():
    return envs.VLLM_ENABLE_V1_MULTIPROCESSING


def _loaded_tokens():
    return metric("vllm:external_prefix_cache_hits")


def _prepare():
    for name in _TIME_LIMITS:
        module, _, limit = name.partition(":")
        pkgutil.resolve_name(name)  # This raises if the limit has moved.
        setattr(sys.modules[module], limit, 3600)
    if hub_cache := os.environ.get("HF_HUB_CACHE"):  # The library read this when it was imported.
        importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE = hub_cache
    if path := os.environ.get("RECORD_OF_SAVES"):
        _record_saves(Path(path))


def _record_saves(path):
    """Every worker appends a line for each save that it starts."""
    start_transfers = PagedKV._start

    def recording(pages, requests, stream, *, is_load, **terms):
        requests = [(list(keys), page_ids) for keys, page_ids in requests]
        if not is_load:
            keys = [key.hex() for each, _ in requests for key in each]
            with path.open("a") as record:
                record.write(json.dumps([encode(pages._ends.contract).hex(), keys]) + "\n")
        return start_transfers(pages, requests, stream, is_load=is_load, **terms)

    PagedKV._start = recording


def _inspect(function):
    """Importing a model's class can start CUDA, which a process that is yet to fork must not."""
    if not (ON_GPU and _has_core_process()):
        return function()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return cloudpickle.loads(pool.submit(_run_pickled, cloudpickle.dumps(function)).result())


def _run_pickled(function, *arguments):
    return cloudpickle.dumps(cloudpickle.loads(function)(*arguments))


def _run_for_test(core, function):
    return _run_pickled(function, core)


EngineCore.run_for_test = _run_for_test
# vLLM would import itself again to inspect a model's class, and in each process that it starts.
registry._run_in_subprocess = _inspect
envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
if not ON_GPU:
    for _name in _IMPORTS_FOR_THE_CPU:
        importlib.import_module(_name)
    cpu_models.import_models_without_torchvision()
    cpu_models.add_mamba2_checkpoints()
    importlib.import_module("cpu_stand_ins.sparse_attention").install()
gc.freeze()
