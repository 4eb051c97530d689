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
