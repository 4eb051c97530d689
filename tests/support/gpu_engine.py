"""An engine with pages on a GPU, real or fake, that needs no torch."""

from types import SimpleNamespace

import gpucache
from gpucache import vmm
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.ranks import read, write

BLOCK_BYTES, PAGES = 256 << 10, 32
CONTRACT = contract_of(BLOCK_BYTES)


class GpuEngine:
    def __init__(self, address, credentials, gpu=0):
        self.client = gpucache.connect(address, credentials, timeout=60)
        self.cache = self.client.cache(CONTRACT)
        self.memory = vmm.allocate(PAGES * BLOCK_BYTES, gpu, handle_types=vmm.HandleType.NONE)
        shaped = self.memory.__cuda_array_interface__ | {"shape": (PAGES, BLOCK_BYTES)}
        self.pages = self.cache.register([SimpleNamespace(__cuda_array_interface__=shaped)])

    def put(self, name, count):
        keys = chain(CONTRACT, count, name)
        return self.cache.put(keys, blocks_for(CONTRACT, keys))

    def load(self, name, count):
        """How many blocks came, each checked bit for bit."""
        keys = chain(CONTRACT, count, name)
        write(self.memory, bytes(count * BLOCK_BYTES))
        loaded = self.pages.load(keys, range(count)).result()
        expected = b"".join(blocks_for(CONTRACT, keys[:loaded]))
        assert read(self.memory, count * BLOCK_BYTES).startswith(expected)
        return loaded
