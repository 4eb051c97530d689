"""vLLM's real API server on loopback, for the benchmark and the tests, in vLLM's environment."""

import contextlib
import functools
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from loopback import free_port

from gpucache.testing import EmbeddedServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What `vllm serve` runs. That command itself fails in a build whose package has another name.
SERVE = "vllm.entrypoints.launchers.api_server.entry"
PATIENCE_S = 1200
MANUAL = Path(__file__).parents[1] / "docs" / "vllm.md"
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",  # for the routes that reset the cache
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # else the CPU build overrides the choice of executor
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@dataclass(frozen=True, slots=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int


class Vllm:
    """Starts at once; `wait` until it serves. With a `cache`, it has the manual's own flag."""

    def __init__(
        self, cache: EmbeddedServer | None, flags: Sequence[str] = (), model: str = MODEL
    ) -> None:
        _download(model)
        self._port = free_port()
        command = [sys.executable, "-m", SERVE, "--model", model]
        command += ["--host", "127.0.0.1", "--port", str(self._port), "--served-model-name", "base"]
        command += ["--enable-prompt-tokens-details", *flags]
        environment = os.environ | ENVIRONMENT
        if cache is not None:
            flag = re.findall(r"(--kv-transfer-config) '([^']+)'", MANUAL.read_text())[0]
            command += flag
            environment["GPUCACHE_ADDRESS"] = cache.address
            environment["GPUCACHE_CREDENTIALS"] = str(cache.credentials)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        self._process = subprocess.Popen(
            command, env=environment, stdout=self._log, stderr=self._log, start_new_session=True
        )

    def wait(self) -> Self:
        give_up_at = time.monotonic() + PATIENCE_S
        while self._process.poll() is None and time.monotonic() < give_up_at:
            with contextlib.suppress(ConnectionError), self._request("GET", "/health"):
                return self
            time.sleep(0.2)
        raise RuntimeError(f"vLLM did not start:\n{self.log()[-8000:]}")

    def stream(self, prompt: Sequence[int], new_tokens: int, **fields: Any) -> Iterator[Any]:
        """The events of a greedy completion, as they come."""
        body = {
            "model": "base",
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self._request("POST", "/v1/completions", body | fields) as reply:
            yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))

    def post(self, path: str, body: object = None) -> Any:
        with self._request("POST", path, body) as reply:
            return json.loads(reply.read() or "null")

    def forget(self) -> None:
        """Empty vLLM's own prefix cache, and leave the connector alone."""
        if self.post("/reset_prefix_cache") != {"success": True}:
            raise RuntimeError("vLLM did not reset its prefix cache")

    def metric(self, name: str) -> float:
        with self._request("GET", "/metrics") as reply:
            lines = reply.read().decode().splitlines()
        (line,) = (line for line in lines if line.startswith(name + "{"))
        return float(line.split()[-1])

    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    @contextlib.contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[Any]:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{path}: {reply.read()!r}\n{self.log()[-8000:]}")
            yield reply


def answer(events: Iterator[Any]) -> Answer:
    *parts, last = events
    choices = [part["choices"][0] for part in parts]
    return Answer(
        [token for choice in choices for token in choice["token_ids"]],
        [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
        (last["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
    )


@functools.cache
def _download(model: str) -> None:
    """Here, so that vLLM itself needs no network."""
    snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
