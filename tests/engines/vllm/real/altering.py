"""The control of a test that hits: it alters the stored blocks. The test's thread runs it."""

import contextlib


@contextlib.contextmanager
def zeroed(cache, saves, layers=None):
    """Within the `with` block, the blocks of `Engine.take_saves` hold zeros in the server.

    Zero is a valid value in every dtype. `layers` limits it to the layers of these indexes.
    """
    with cache.connect(timeout=60) as client:
        originals = []
        for contract, keys in saves.items():
            blocks = client.cache(contract)
            # The keys need not be one chain, and `get` stops at the first that is not stored.
            found = {key: block for key in keys for block in blocks.get([key])}
            assert found, "none of these blocks is stored"
            originals.append((blocks, found))
            _replace(blocks, {key: _zero(contract, each, layers) for key, each in found.items()})
        yield
        for blocks, found in originals:
            _replace(blocks, found)


def _zero(contract, block, layers):
    if layers is None:
        return bytes(len(block))
    altered = bytearray(block)
    for layer in layers:
        start, size = sum(contract.layer_bytes[:layer]), contract.layer_bytes[layer]
        altered[start : start + size] = bytes(size)
    return altered


def _replace(blocks, by_key):
    assert blocks.invalidate(by_key) == len(by_key)
    assert blocks.put(by_key, by_key.values()) == len(by_key)
