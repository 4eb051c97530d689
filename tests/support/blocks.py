"""Contracts, keys and blocks that can be checked from their keys alone."""

import hashlib

import gpucache


def contract_of(block_bytes=4096, **fields):
    usual = {"model": "test/model", "revision": "r1", "dtype": "uint8", "block_tokens": 16}
    shape = {"layers": 1, "kv_heads": 1, "head_dim": 1, "layer_bytes": [block_bytes]}
    return gpucache.EngineBlockContract(**{**usual, **shape, **fields})


def chain(contract, count, salt=""):
    return contract.keys(range(count * contract.block_tokens), salt=str(salt))


def blocks_for(contract, keys):
    return [hashlib.shake_128(key).digest(contract.block_bytes) for key in keys]


def kv_for(contract, keys, wild=()):
    """Blocks that look like bfloat16 KV, except at the `wild` positions, which cannot be packed."""
    blocks = blocks_for(contract, keys)
    tame = bytes(byte & 0x83 | 0x3C for byte in range(256))
    for at in set(range(len(keys))) - set(wild):
        block = bytearray(blocks[at])
        block[1::2] = block[1::2].translate(tame)
        blocks[at] = bytes(block)
    return blocks
