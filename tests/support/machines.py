"""Where an engine's pages are: the CPU, a fake GPU, or a real one. One test runs on all three."""

import math

import numpy as np
import pytest
import torch

from tests.support import fake_gpu
from tests.support.fake_gpu import OnFakeGpu

GPUS = ["fake-gpu", pytest.param("gpu", marks=pytest.mark.gpu)]


class Machine:
    def __init__(self, kind, monkeypatch, start_server, tmp_path):
        self.fake = fake_gpu.install(monkeypatch, tmp_path) if kind == "fake-gpu" else None
        self.device = "cuda" if kind == "gpu" else "cpu"
        self._start_server = start_server
        self._bits = np.random.PCG64(0)
        if kind != "gpu":
            torch.set_num_threads(1)  # On a busy machine, torch's threads wait for each other.

    def server(self, host_memory="64MiB", gpu_memory="0", **options):
        return self._start_server(host_memory, gpu_memory, **options)

    def random(self, *shape, dtype=torch.bfloat16):
        """Gives random bits rather than random values, because NaNs must survive too."""
        size_bytes = math.prod(shape) * dtype.itemsize
        bits = self._bits.random_raw(-(-size_bytes // 8)).view(np.uint8)[:size_bytes]
        return torch.from_numpy(bits).to(self.device).view(dtype).view(shape)

    def layers_of(self, blocks, layers):
        """Page `n` of each has its share of block `n`."""
        whole = torch.frombuffer(bytearray().join(blocks), dtype=torch.uint8).to(self.device)
        return list(whole.view(len(blocks), layers, -1).transpose(0, 1).contiguous())

    def register(self, cache, layers, **options):
        def wrapped(layer):
            return tuple(map(wrapped, layer)) if isinstance(layer, tuple) else OnFakeGpu(layer)

        return cache.register(list(map(wrapped, layers)) if self.fake else layers, **options)

    def synchronize(self):
        """Finish what the engine's own stream has queued, and nothing else."""
        if self.fake:
            self.fake.synchronize(0)
        elif self.device == "cuda":
            torch.cuda.current_stream().synchronize()


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).cpu().numpy().tobytes()
