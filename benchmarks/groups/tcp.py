"""One client's gets and puts over TCP, beside plain sockets, Python's ssl and Valkey."""

import contextlib
import shutil
import threading
from functools import partial

import numpy as np

from gpucache.measuring.buffers import HostBuffers
from gpucache.measuring.rows import OURS, Contender, Row, in_turns
from gpucache.measuring.sockets import PlainSockets
from gpucache.measuring.workload import TIMEOUT_S, await_memory, fill_at_random
from gpucache.testing import EmbeddedServer
from groups import GIB, MIB, SWEEP_BLOCK_BYTES, Jobs, Scale, sized
from groups.lane_profile import lane_profile
from groups.valkey_peer import Valkey, ValkeyBlocks


class Rig(contextlib.ExitStack):
    """A server, a TCP client, its buffers, and plain sockets to compare with.

    The group's jobs share it on the main thread. Each job uses new keys, so one that fails does not
    spoil the next.
    """

    def __init__(self, scale: Scale, config: str = "") -> None:
        super().__init__()
        self.scale, self.workload = scale, scale.workload(GIB, 2 * MIB, 5)
        self.server = self.enter_context(EmbeddedServer(self.workload.room_bytes, config=config))
        self.content = fill_at_random(np.empty(self.workload.size_bytes, np.uint8))
        self.found = np.ones_like(self.content)
        self.plain = self.enter_context(PlainSockets(self.found))
        self.client = self.enter_context(self.server.connect(timeout=TIMEOUT_S, data_path="tcp"))
        self.ours = HostBuffers(self.client, self.workload, self.content, self.found)
        await_memory(self.server)

    def beside(self, path: str, peers: dict) -> list[Row]:
        """Each of `peers` has a `get` and a `put` that return a rate."""
        peers = {**peers, "plain sockets": self.plain}
        gets, puts = (
            {name: getattr(p, way) for name, p in peers.items()} for way in ("get", "put")
        )
        return self.ours.rows(path, gets, puts)

    def profiles(self, path: str) -> list[Row]:
        moves = {"put": self.ours.put, "get": self.ours.get}
        return [lane_profile(f"{path} {way}", self.workload, move) for way, move in moves.items()]


def jobs(scale: Scale) -> Jobs:
    with Rig(scale) as rig:
        yield partial(sealed, rig)
        yield partial(rig.profiles, "TCP")
        yield partial(while_busy, rig)
        for block_bytes in SWEEP_BLOCK_BYTES:
            yield partial(by_block_size, rig, block_bytes)
    with Rig(scale, "seal_lanes = false") as rig:
        yield partial(rig.beside, "unsealed TCP", {})
        yield partial(rig.profiles, "unsealed TCP")


def sealed(rig: Rig) -> list[Row]:
    # The slow contenders move a quarter of the bytes, since all would take them a minute.
    quarter = slice(rig.workload.size_bytes // 4)
    with contextlib.ExitStack() as stack:
        peers = {
            "ssl": stack.enter_context(PlainSockets(rig.found[quarter], rig.server.credentials))
        }
        if shutil.which("valkey-server"):
            blocks = rig.content[quarter].reshape(-1, rig.workload.block_bytes)
            peers["Valkey"] = stack.enter_context(
                ValkeyBlocks(stack.enter_context(Valkey()), blocks)
            )
        return rig.beside("TCP", peers)


def while_busy(rig: Rig) -> list[Row]:
    def beside_python(move: Contender) -> float:
        rates = []
        mover = threading.Thread(target=lambda: rates.append(move()))
        mover.start()
        while mover.is_alive():
            sum(range(100))
        return rates[0]

    # The busy runs have a client of their own, because lanes adapt to how busy the engine is.
    with rig.server.connect(timeout=TIMEOUT_S, data_path="tcp") as client:
        busy = HostBuffers(client, rig.workload, rig.content, rig.found)
        puts = {"idle": rig.ours.put, OURS: partial(beside_python, busy.put)}
        put = in_turns("busy TCP put", rig.scale.rounds(3), puts)
        rig.ours.chain = busy.chain
        gets = {"idle": rig.ours.get, OURS: partial(beside_python, busy.get)}
        get = in_turns("busy TCP get", rig.scale.rounds(3), gets)
        profile = lane_profile(get.work, rig.workload, gets[OURS])
        busy.check(get.work)
    return [get, put, profile]


def by_block_size(rig: Rig, block_bytes: int) -> list[Row]:
    workload = rig.scale.workload(512 * MIB, block_bytes, 3)
    rows = HostBuffers(rig.client, workload, rig.content, rig.found).rows("TCP", {}, {})
    with rig.server.connect(timeout=TIMEOUT_S, data_path="shared") as client:
        rows += HostBuffers(client, workload, rig.content, rig.found).rows("shared", {}, {})
    return sized(rows, 512 * MIB, block_bytes)
