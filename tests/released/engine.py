"""An engine that stores and checks chains of blocks, with whichever gpucache it imports.

The tests use the class with today's client. As a program with a release on its path, this file
answers each line `[method, arguments...]` of JSON with a line that holds the result.
"""

import json
import sys
import zlib

import numpy as np

import gpucache

BLOCKS = 8
LAYERS, PAGE_SHAPE = 4, (128, 8, 128)  # These make a block of 2 MiB.
PAGE_IDS = [7, 3, 9, 4, 0, 8, 1, 5]


class Engine:
    """A chain is known by its salt, from which its keys and its bytes follow."""

    def __init__(self):
        tokens, heads, head_dim = PAGE_SHAPE
        self._contract = gpucache.EngineBlockContract(
            model="org/model",
            revision="r1",
            dtype="bfloat16",
            layers=LAYERS,
            kv_heads=heads,
            head_dim=head_dim,
            block_tokens=tokens,
            extra={"order": "NHD", "scaled": False, "version": 1},
        )
        self._client = self._cache = None

    def source(self):
        return gpucache.__file__

    def connect(self, address, credentials, data_path):
        self.close()
        self._client = gpucache.connect(address, credentials, data_path=data_path, timeout=120)
        self._cache = self._client.cache(self._contract)

    def pack(self):
        self._cache = self._client.cache(self._contract, packed=True)

    def close(self):
        if self._client:
            self._client.close()

    def _keys(self, salt):
        tokens = range(BLOCKS * self._contract.block_tokens)
        return self._contract.keys(tokens, salt, adapter="lora", media=[(200, 30, b"image")])

    def _blocks(self, salt):
        """Returns an array whose axes are block, layer, K or V, and then those of a page."""
        words = np.random.PCG64(zlib.crc32(salt.encode())).random_raw(
            BLOCKS * self._contract.block_bytes // 8
        )
        values = words.view(np.uint16).reshape(BLOCKS, LAYERS, 2, *PAGE_SHAPE)
        if salt.startswith("packed"):  # All but the third block then fit their packed form.
            values[np.arange(BLOCKS) != 2] &= 0x83FF
        return values

    def put(self, salt):
        return self._cache.put(self._keys(salt), list(self._blocks(salt)))

    def get(self, salt):
        """Returns, for each block that came, whether its bytes are right."""
        found = zip(self._cache.get(self._keys(salt)), self._blocks(salt), strict=False)
        return [bytes(block) == expected.tobytes() for block, expected in found]

    def lookup(self, salt):
        return self._cache.lookup(self._keys(salt))

    def lookup_async(self, salt):
        return self._client.lookup_async([self._contract], self._keys(salt)).result()

    def contains(self, salt):
        return list(self._cache.contains(self._keys(salt)))

    def invalidate(self, salt, position):
        return self._cache.invalidate([self._keys(salt)[position]])

    def save(self, salt):
        tensors = np.zeros((LAYERS, 2, 10, *PAGE_SHAPE), np.uint16)
        tensors[:, :, PAGE_IDS] = np.moveaxis(self._blocks(salt), 0, 2)
        with self._cache.register(list(tensors)) as pages:
            return pages.save(self._keys(salt), PAGE_IDS).result()

    def load(self, salt):
        """Returns, for each block that came, whether its page is right."""
        tensors = np.zeros((LAYERS, 2, 10, *PAGE_SHAPE), np.uint16)
        with self._cache.register(list(tensors)) as pages:
            count = pages.load(self._keys(salt), PAGE_IDS).result()
        loaded = zip(PAGE_IDS[:count], self._blocks(salt), strict=False)
        return [np.array_equal(tensors[:, :, page], expected) for page, expected in loaded]

    def stats(self):
        stats = self._client.stats
        return {
            "epoch": stats.epoch,
            "faults": dict(stats.faults),
            "tcp": stats.payload_bytes_sent + stats.payload_bytes_received,
            "shared": stats.shared_bytes_written + stats.shared_bytes_read,
        }

    def apply_membership(self, directory, credentials, addresses):
        """Returns the shards that were not told."""
        members = [gpucache.Member(*each) for each in addresses.items()]
        return dict(gpucache.ControlPlane(directory, credentials).apply_membership(members).untold)


if __name__ == "__main__":
    engine = Engine()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), flush=True)
    engine.close()
