"""Where an engine's pages are: the CPU, a fake GPU, or a real one. One test runs on all three."""

import pytest
import torch

from tests.support import fake_gpu
from tests.support.fake_gpu import OnFakeGpu

GPUS = ["fake-gpu", pytest.param("gpu", marks=pytest.mark.gpu)]


class Machine:
    def __init__(self, kind, monkeypatch, start_server, stack, tmp_path):
        self.fake = fake_gpu.install(monkeypatch, tmp_path) if kind == "fake-gpu" else None
        self.device = "cuda" if kind == "gpu" else "cpu"
        self._start_server = start_server

    def server(self, host_memory="64MiB", gpu_memory="0", **options):
        return self._start_server(host_memory, gpu_memory, **options)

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
