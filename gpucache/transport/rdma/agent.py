"""One NIXL agent with its UCX backend, as thin wrappers of NIXL's calls."""

import importlib
import importlib.util
from typing import Any

import numpy as np

from gpucache.errors import Unavailable
from gpucache.memory.spans import Addresses

_BUILDS = ("nixl_cu13", "nixl_cu12")
_IDLE_POLL_US = 100_000


def find_library() -> str:
    for name in _BUILDS:
        if importlib.util.find_spec(name):
            return name
    raise Unavailable(
        "NIXL is not installed; run pip install 'gpucache[rdma]', or to do without the torch "
        "that it asks for, pip install --no-deps nixl-cu12"
    )


class Agent:
    """NIXL's agent. One thread calls it, and NIXL's own thread answers other agents.

    A call that fails raises one of NIXL's exceptions. A read that has failed or is unfinished may
    write to its target for as long as the process lives, because NIXL cannot cancel one.
    """

    def __init__(self, name: str) -> None:
        # NIXL's own wrapper of these bindings makes the agent's thread spin while it is idle.
        self._nixl = nixl = importlib.import_module(f"{find_library()}._bindings")
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay = _IDLE_POLL_US
        self._agent = nixl.nixlAgent(name, config)
        self._backends = [self._agent.createBackend("UCX", {})]

    def register(self, address: int, size_bytes: int, on_gpu: bool) -> bytes:
        """Return the key with which another agent can read the memory, and also write it."""
        region = self._region(address, size_bytes, on_gpu)
        self._agent.registerMem(region, self._backends)
        key: bytes = self._agent.getLocalPartialMD(region, True, self._backends)
        return key

    def deregister(self, address: int, size_bytes: int, on_gpu: bool) -> None:
        self._agent.deregisterMem(self._region(address, size_bytes, on_gpu), self._backends)

    def learn(self, key: bytes) -> None:
        self._agent.loadRemoteMD(key)

    def start_read(self, agent: str, runs: Addresses, on_gpu: bool) -> Any:
        """Each of `runs` is an address in host memory here, one in that agent, and a size."""
        here, there = np.zeros((2, len(runs), 3), np.uint64)
        here[:, :2], there[:, :2] = runs[:, ::2], runs[:, 1:]
        nixl = self._nixl
        ends = (
            nixl.nixlXferDList(nixl.DRAM_SEG, here),
            nixl.nixlXferDList(self._kind(on_gpu), there),
        )
        read = self._agent.createXferReq(nixl.NIXL_READ, *ends, agent, "", self._backends)
        self._agent.postXferReq(read, "")
        return read

    def finish(self, read: Any) -> bool:
        """Return whether the read is complete, and if so release it."""
        if self._agent.getXferStatus(read) == self._nixl.NIXL_IN_PROG:
            return False
        self._agent.releaseXferReq(read)
        return True

    def _region(self, address: int, size_bytes: int, on_gpu: bool) -> Any:
        # UCX tells the GPU from the address, so NIXL's device number is always 0.
        return self._nixl.nixlRegDList(self._kind(on_gpu), [(address, size_bytes, 0, "")])

    def _kind(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG
