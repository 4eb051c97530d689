"""SGLang's whole HTTP server on the CPU, forked from the tests so that it is imported only once."""

import contextlib
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from unittest.mock import Mock

import on_cpu
import requests
import torch
import transformers
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  (Each fork would import it.)
from sglang.srt.server_args import prepare_server_args

from gpucache.engines.sglang import tensors, watch
from tests.support.servers import eventually

PAGE, WAIT_S = 16, 240
PROMPT_TOKENS = 6 * PAGE + 5
HIT = 6 * PAGE
_FLAGS = f"""
    --device cpu --host 127.0.0.1 --skip-tokenizer-init --skip-server-warmup --log-level warning
    --attention-backend torch_native --grammar-backend none --page-size {PAGE}
    --admin-api-key for-tests --max-total-tokens 4096 --enable-hierarchical-cache
    --hicache-io-backend direct
    --hicache-mem-layout layer_first --hicache-storage-prefetch-policy wait_complete
""".split()
_SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_FORK = multiprocessing.get_context("fork")


def write_model(path, seed=0, kind="llama", alter=None, **config):
    """Saves tiny random weights. `alter` may change the model first."""
    torch.manual_seed(seed)
    shape = transformers.AutoConfig.for_model(kind, **_SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(shape).to(torch.bfloat16)
    if alter:
        with torch.no_grad():
            alter(model)
    model.save_pretrained(path)
    return path


def prompt(seed):
    return random.Random(seed).choices(range(3, 256), k=PROMPT_TOKENS)


class Engine:
    """A running server, in a process group of its own. The test's thread calls it.

    With `options` of None it starts without a backend. It raises RuntimeError, with the server's
    output, if the server ends before it is ready. Leaving a `with` block kills all its processes.
    """

    def __init__(self, model, options, log_path, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, self._log_path = f"http://127.0.0.1:{port}", log_path
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.headers["Authorization"] = "Bearer for-tests"
        arguments = [*_FLAGS, "--model-path", str(model), "--port", str(port), *map(str, flags)]
        if options is not None:
            arguments += ["--hicache-storage-backend", "dynamic"]
            arguments += ["--hicache-storage-backend-extra-config", json.dumps(options)]
        self._pipes = [_FORK.Pipe() for _ in range(2)]
        theirs = [pipe[1] for pipe in self._pipes]
        self._process = _FORK.Process(target=_serve, args=(arguments, theirs, log_path))
        self._process.start()
        try:
            eventually(self._is_ready, WAIT_S)
        except BaseException:
            self.__exit__()
            raise
        self._ranks = [pipe[0] for pipe in self._pipes if pipe[0].poll() and pipe[0].recv()]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._http.close()

    @property
    def log(self):
        return self._log_path.read_text()

    def post(self, path, *, ok=True, method="POST", **body):
        reply = self._http.request(method, f"{self._url}/{path}", json=body, timeout=WAIT_S)
        assert reply.ok == ok, (reply.text, self.log)
        return reply

    def ask(self, tokens, **more):
        """Returns the tokens that hit and the answer, once the prompt's pages are written."""
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        about = self.post("generate", **body, **more).json()["meta_info"]
        for rank in range(len(self._ranks)):
            eventually(lambda rank=rank: self.inside(_has_written, rank=rank), WAIT_S)
        return about["cached_tokens"], [each[:2] for each in about["output_token_logprobs"]]

    def hits(self, tokens, **more):
        return self.ask(tokens, **more)[0]

    def flush(self):
        self.post(f"flush_cache?timeout={WAIT_S}")

    def update(self, model, **more):
        self.post("update_weights_from_disk", model_path=str(model), **more)

    def attach(self, options):
        """Replaces the backend, if there is one."""
        self.post("hicache/storage-backend", method="DELETE")
        self.post(
            "hicache/storage-backend",
            method="PUT",
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config_json=json.dumps(options),
        )

    def inside(self, function, *arguments, rank=0):
        """Calls `function(scheduler, ...)` on a thread of the scheduler's process."""
        self._ranks[rank].send((function, arguments))
        assert self._ranks[rank].poll(WAIT_S), self.log
        failure, result = self._ranks[rank].recv()
        assert failure is None, failure
        return result

    def _is_ready(self):
        if not self._process.is_alive():
            raise RuntimeError(self.log)
        with contextlib.suppress(requests.RequestException):
            return self._http.get(f"{self._url}/model_info", timeout=5).ok
        return False


def fail_naming(_, on):
    watch.name_rank = Mock(side_effect=torch.OutOfMemoryError) if on else tensors.name_rank


def _has_written(scheduler):
    """A page is briefly in no queue between two of them, so two turns of the loop must agree."""
    for _ in range(2):
        turned = scheduler.turned = threading.Event()
        turned.wait()
        if not scheduler.was_idle:
            return False
    return True


def _serve(arguments, pipes, log_path):
    os.setsid()
    with open(log_path, "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    logging.root.handlers.clear()
    on_cpu.replace_cuda_calls()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    run, process_inputs = Scheduler.run_event_loop, Scheduler.process_input_requests

    def run_beside_thread(scheduler):
        pipe = pipes[torch.distributed.get_rank()]
        scheduler.turned = threading.Event()
        pipe.send(True)
        threading.Thread(target=_answer, args=(scheduler, pipe), daemon=True).start()
        run(scheduler)

    def process_and_rest(scheduler, inputs):
        process_inputs(scheduler, inputs)
        busy = scheduler.tree_cache.transfers_in_flight() or scheduler.running_batch.reqs
        scheduler.was_idle = not busy
        scheduler.turned.set()
        time.sleep(0.005)  # An idle scheduler would otherwise take a whole core.

    Scheduler.run_event_loop, Scheduler.process_input_requests = run_beside_thread, process_and_rest
    settings = prepare_server_args(arguments)
    # SGLang wants a list of cores for each rank, and binds threads to them only in its own kernels.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * settings.tp_size * settings.pp_size)
    launch_server(settings)


def _answer(scheduler, pipe):
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(scheduler, *arguments)))
        except Exception:  # noqa: BLE001  (The test's process raises it.)
            pipe.send((traceback.format_exc(), None))
