"""Where an engine's pages are: the CPU, a fake GPU, or a real one. One test runs on all three."""

import contextlib
import queue
import threading

import pytest
import torch
import trio

import gpucache
from gpucache.memory.sizes import parse_size
from gpucache.server import daemon, settings
from tests.support.fake_gpu import FakeDevice, OnFakeGpu

GPUS = ["fake-gpu", pytest.param("gpu", marks=pytest.mark.gpu)]


class Machine:
    def __init__(self, kind, monkeypatch, start_server, stack, tmp_path):
        self.fake = FakeDevice() if kind == "fake-gpu" else None
        self.device = "cuda" if kind == "gpu" else "cpu"
        self._start_server, self._stack, self._state_dir = start_server, stack, tmp_path / "state"
        if self.fake:
            monkeypatch.setattr("gpucache.client.resources.open_device", lambda _: self.fake)
            monkeypatch.setattr("gpucache.client.tensors.ordinal_of", lambda _: 0)
            monkeypatch.setattr("gpucache.server.daemon.open_device", lambda _: FakeDevice())

    def server(self, host_memory="64MiB", gpu_memory="0"):
        if self.fake is None or gpu_memory == "0":
            return self._start_server(host_memory, gpu_memory)
        sizes = {"host_memory": parse_size(host_memory), "gpu_memory": parse_size(gpu_memory)}
        loaded = settings.load(None, listen="127.0.0.1:0", state_dir=self._state_dir, **sizes)
        return self._stack.enter_context(contextlib.closing(_ServerInThread(loaded)))

    def random(self, *shape, dtype=torch.bfloat16):
        """Random bits, not random values: NaNs must survive too."""
        *outer, last = shape
        raw = torch.randint(0, 256, (*outer, last * dtype.itemsize), dtype=torch.uint8)
        return raw.to(self.device).view(dtype)

    def register(self, cache, layers, **options):
        def dressed(layer):
            return tuple(map(dressed, layer)) if isinstance(layer, tuple) else OnFakeGpu(layer)

        return cache.register(list(map(dressed, layers)) if self.fake else layers, **options)

    def synchronize(self):
        """Finish what the engine's own stream has queued, and nothing else."""
        if self.fake:
            self.fake.synchronize(0)
        elif self.device == "cuda":
            torch.cuda.current_stream().synchronize()


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).cpu().numpy().tobytes()


class _ServerInThread:
    """A fake GPU cannot be handed to a child process."""

    def __init__(self, loaded):
        ready, self._stop = queue.Queue(), threading.Event()
        serve = daemon.Shard(loaded).serve
        arguments = (serve, ready.put, lambda: trio.to_thread.run_sync(self._stop.wait))
        self._thread = threading.Thread(target=trio.run, args=arguments, daemon=True)
        self._thread.start()
        self.address = str(ready.get(timeout=60))
        self.credentials = loaded.state_dir / "credentials" / "default.pem"

    def connect(self, **options):
        return gpucache.connect(self.address, self.credentials, **options)

    def close(self):
        self._stop.set()
        self._thread.join()
