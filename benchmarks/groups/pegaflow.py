"""The host tier to and from shuffled pages, beside PegaFlow with each of its transfer backends."""

import contextlib
import itertools
import pickle
import secrets
import subprocess
from functools import partial

import numpy as np
import torch
from loopback import await_port, free_port, raise_loopback
from pegaflow._bin_utils import binary_env, find_binary
from pegaflow.ipc_wrapper import CudaIPCWrapper
from pegaflow.pegaflow import EngineRpcClient, PyLoadState

from gpucache.cuda.device import open_device
from gpucache.measuring.pages import EnginePages, GpuMemory
from gpucache.measuring.rows import OURS, Row, expect_count, gb_per_s, in_turns
from gpucache.measuring.workload import LAYERS, TIMEOUT_S, Workload, await_memory
from gpucache.testing import EmbeddedServer
from groups import GIB, MIB, Jobs, Scale, renamed

BACKENDS = ["direct", "kernel"]


def jobs(scale: Scale) -> Jobs:
    raise_loopback()
    yield partial(beside_pegaflow, scale.workload(GIB, 2 * MIB, 5))


def beside_pegaflow(workload: Workload) -> list[Row]:
    with contextlib.ExitStack() as stack:
        port, pool = free_port(), (len(BACKENDS) + 1) * workload.size_bytes
        command = [find_binary("pegaflow-server-py"), f"--addr=127.0.0.1:{port}"]
        command += [f"--http-addr=127.0.0.1:{free_port()}", f"--pool-size={pool // MIB}mb"]
        theirs = subprocess.Popen([*command, "--log-level=error"], env=binary_env())
        stack.callback(stack.enter_context(theirs).kill)
        server = stack.enter_context(EmbeddedServer(workload.room_bytes))
        memory = stack.enter_context(GpuMemory(open_device(0), workload.size_bytes))
        ours = EnginePages(stack.enter_context(server.connect(timeout=TIMEOUT_S)), workload, memory)
        peers = {f"PegaFlow, {name}": PegaPages(workload, name) for name in BACKENDS}
        await_memory(server)
        await_port(theirs, port)
        for peer in peers.values():
            peer.register(port)
        both = {**peers, OURS: ours}
        rows = [
            in_turns(work, workload.rounds, {name: getattr(p, way) for name, p in both.items()})
            for work, way in [("pages to host tier", "save"), ("host tier to pages", "load")]
        ]
        ours.check("a load")
        return renamed(rows, "beside PegaFlow")


class PegaPages:
    """Makes the calls of PegaFlow's vLLM connector, on pages of the same shape as gpucache's.

    The main thread calls `register` once, and then `save` and `load`, which raise on any failure.
    """

    def __init__(self, workload: Workload, backend: str) -> None:
        self._workload, self._name = workload, backend
        shape = (2, workload.blocks, workload.block_bytes // (2 * LAYERS))
        self._content = torch.randint(256, (LAYERS, *shape), dtype=torch.uint8, device="cuda")
        self._layers = {f"layer{n}": each.clone() for n, each in enumerate(self._content)}
        self._requests = map(str, itertools.count())

    def register(self, port: int) -> None:
        torch.cuda.synchronize()
        self._client = EngineRpcClient(f"http://127.0.0.1:{port}")
        _, blocks, piece_bytes = self._content[0].shape
        handles = [pickle.dumps(CudaIPCWrapper(each)) for each in self._layers.values()]
        geometry = ([each] * LAYERS for each in (blocks, piece_bytes, blocks * piece_bytes, 2))
        instance = (self._name, self._name, 0, 0, 1, 1, 0)  # This is rank 0 of 1, on GPU 0.
        layers = (list(self._layers), handles, *geometry)
        _expect_ok(self._client.register_context_batch(*instance, *layers, self._name, False))

    def save(self) -> float:
        self._saved_from = np.random.default_rng().permutation(self._workload.blocks).tolist()
        self._hashes = [secrets.token_bytes(32) for _ in self._saved_from]
        saves = [(name, self._saved_from, self._hashes) for name in self._layers]
        save = partial(self._client.save, self._name, 0, 0, 0, saves)
        return gb_per_s(self._workload.size_bytes, lambda: _expect_ok(save()))

    def load(self) -> float:
        def load() -> None:
            found = self._client.query_prefetch(self._name, self._hashes, next(self._requests))
            expect_count(found.num_hit_blocks, len(into))
            what = ([list(self._layers)], [(found.lease, [into])])
            _expect_ok(self._client.load(self._name, 0, 0, state.shm_name(), *what))
            while not state.is_ready():
                pass

        into = np.random.default_rng().permutation(self._workload.blocks).tolist()
        state = PyLoadState()
        rate = gb_per_s(self._workload.size_bytes, load)
        for found, content in zip(self._layers.values(), self._content, strict=True):
            _expect_ok((found[:, into].equal(content[:, self._saved_from]), "wrong bytes"))
        return rate


def _expect_ok(answer: tuple[bool, str]) -> None:
    if not answer[0]:
        raise RuntimeError(f"PegaFlow: {answer[1]}")
