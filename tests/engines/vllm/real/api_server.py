"""vLLM's real API server on loopback, started from a command line with the manual's flag.

Unlike an `Engine`, it shares no imports with another process, and nothing in it is replaced.
"""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from engine import ARGUMENTS, Answer, manuals_flag
from processes import ENVIRONMENT, HANG_LIMIT_S

# `vllm serve` runs this module, but itself fails in a build whose package has another name.
SERVE = "vllm.entrypoints.launchers.api_server.entry"
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # This adds the routes that reset the cache.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Otherwise the CPU build overrides the executor.
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class ApiServer:
    """Serves from the start of its `with` block, and ends with all its processes at the end."""

    def __init__(self, model, cache, environment, more_flags=()):
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        flags = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in ARGUMENTS.items()
        ]
        command = [sys.executable, "-m", SERVE, "--model", model]
        command += ["--host", "127.0.0.1", "--port", str(self._port), "--served-model-name", "base"]
        command += ["--enable-prompt-tokens-details", *manuals_flag(), *flags, *more_flags]
        environment = {
            **os.environ,
            **ENVIRONMENT,
            **_ENVIRONMENT,
            **environment,
            "GPUCACHE_ADDRESS": cache.address,
            "GPUCACHE_CREDENTIALS": str(cache.credentials),
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        self._process = subprocess.Popen(
            command, env=environment, stdout=self._log, stderr=self._log, start_new_session=True
        )

    def _wait_until_healthy(self):
        give_up_at = time.monotonic() + HANG_LIMIT_S
        while self._process.poll() is None and time.monotonic() < give_up_at:
            with contextlib.suppress(ConnectionError), self._request("GET", "/health"):
                return
            time.sleep(0.2)
        raise RuntimeError(f"vLLM did not start:\n{self.log()[-8000:]}")

    def stream(self, prompt, new_tokens):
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
        with self._request("POST", "/v1/completions", body) as reply:
            yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))

    def post(self, path, body=None):
        with self._request("POST", path, body) as reply:
            return json.loads(reply.read() or "null")

    def reset_prefix_cache(self):
        if self.post("/reset_prefix_cache") != {"success": True}:
            raise RuntimeError("vLLM did not reset its prefix cache")

    def metric(self, name, label=""):
        with self._request("GET", "/metrics") as reply:
            lines = reply.read().decode().splitlines()
        (line,) = (line for line in lines if line.startswith(name + "{") and label in line)
        return float(line.split()[-1])

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def __enter__(self):
        try:
            self._wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    @contextlib.contextmanager
    def _request(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=HANG_LIMIT_S)
        with contextlib.closing(connection):
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{path}: {reply.read()!r}\n{self.log()[-8000:]}")
            yield reply


def answer(events):
    *parts, last = events
    choices = [part["choices"][0] for part in parts]
    return Answer(
        [token for choice in choices for token in choice["token_ids"]],
        [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
        (last["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
    )
