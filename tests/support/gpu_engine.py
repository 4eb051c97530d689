"""An engine with pages on a GPU, real or fake, that needs no torch."""

import functools
import threading
from types import SimpleNamespace
from unittest import mock

import gpucache
from gpucache import vmm
from gpucache.client.pages.gpu import GpuPages
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.ranks import read, write
from tests.support.servers import eventually, status

BLOCK_BYTES, PAGES = 256 << 10, 32
CONTRACT = contract_of(BLOCK_BYTES)


@functools.lru_cache(maxsize=8)
def _blocks(name, count):
    return blocks_for(CONTRACT, chain(CONTRACT, count, name))


class GpuEngine:
    def __init__(self, address, credentials, gpu=0):
        self.client = gpucache.connect(address, credentials, timeout=60)
        self.cache = self.client.cache(CONTRACT)
        self.memory = vmm.allocate(PAGES * BLOCK_BYTES, gpu, handle_types=vmm.HandleType.NONE)
        shaped = self.memory.__cuda_array_interface__ | {"shape": (PAGES, BLOCK_BYTES)}
        self.pages = self.cache.register([SimpleNamespace(__cuda_array_interface__=shaped)])

    def put(self, name, count):
        return self.cache.put(chain(CONTRACT, count, name), _blocks(name, count))

    def load(self, name, count):
        """Returns how many blocks came, and checks each bit for bit."""
        keys = chain(CONTRACT, count, name)
        write(self.memory, bytes(count * BLOCK_BYTES))
        loaded = self.pages.load(keys, range(count)).result()
        expected = b"".join(_blocks(name, count)[:loaded])
        assert read(self.memory, count * BLOCK_BYTES).startswith(expected)
        return loaded

    def promote(self, server, name, count, tier="gpu"):
        """Stores the blocks and reads them, which brings them into a GPU tier."""
        assert self.put(name, count) == self.load(name, count) == count
        eventually(lambda: status(server)["tiers"][tier]["blocks"] == count)
        assert self.load(name, count) == count

    def begin_endless_load(self, name, count):
        """Returns once the load has pinned and mapped its blocks. The process must be killed."""
        holding = threading.Event()

        def hold(*_):
            holding.set()
            threading.Event().wait()

        with mock.patch.object(GpuPages, "copying", hold):
            self.pages.load(chain(CONTRACT, count, name), range(count))
            assert holding.wait(60)
