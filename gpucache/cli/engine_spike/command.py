"""`gpucache engine-spike` says whether an engine with a given ABI could use the stored blocks."""

import argparse
import json

import numpy as np
from numpy.typing import NDArray

from gpucache.base import argtypes
from gpucache.cli import arguments, operating
from gpucache.cli.engine_spike.abi_file import read_abi
from gpucache.client.block_cache import BlockCache
from gpucache.client.client import Client
from gpucache.client.pages import abi
from gpucache.contract import ITEM_BYTES, EngineBlockContract, decode, describe, encode, layer_sizes
from gpucache.errors import Error, Unavailable, one_line
from gpucache.transport.wire import messages


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "abi", metavar="ABI.json", type=argtypes.path, help="a JSON object of a contract's fields"
    )
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    stated = read_abi(options.abi)
    with operating.connected(options, "auto") as shards, Client(shards) as client:
        samples = shards.ask_each(messages.Sample(encode(stated)), messages.Sampled)
        stored = _nearest(stated, [decode(each.contract) for each in samples if each.contract])
        wrong = abi.differences(stated, describe(stored))
        if not wrong:
            _import_block(client.cache(stated), next(each.key for each in samples if each.key))
    if options.json:
        found = [{"field": d.field, "stated": d.stated, "stored": d.found} for d in wrong]
        report = {"compatible": not wrong, "differences": found, "stored": describe(stored)}
        print(json.dumps(report | {"imported_bytes": 0 if wrong else stated.block_bytes}))
    elif not wrong:
        name = one_line(f"{stated.model}@{stated.revision}")
        print(f"compatible: imported a block of {name}, {stated.block_bytes:,} bytes, bit for bit")
    if wrong:
        raise Error(
            f"incompatible: {abi.explain(wrong, 'the file', 'the nearest stored contract')}"
        )


def _nearest(stated: EngineBlockContract, stored: list[EngineBlockContract]) -> EngineBlockContract:
    if not stored:
        raise Unavailable(
            f"nothing is stored in the namespace {stated.namespace!r}, so there is nothing to "
            f"compare; let an engine save a block of the model {stated.model!r} first"
        )
    return min(
        stored,
        key=lambda each: (each.model != stated.model, len(abi.differences(stated, describe(each)))),
    )


def _import_block(cache: BlockCache, key: bytes) -> None:
    """Loads the block into the second of two pages of the stated form, as an engine would."""
    lost = Unavailable("the fields agree, but the block was evicted or did not arrive; try again")
    blocks = cache.get([key])
    if not blocks:
        raise lost
    ends = np.cumsum(layer_sizes(cache.contract))[:-1]
    expected = np.split(np.frombuffer(blocks[0], np.uint8), ends)
    # Both pages start with every bit inverted, so that no byte is right by chance.
    layers = [np.stack([~layer] * 2) for layer in expected]
    with cache.register([_shaped(cache.contract, each) for each in layers], page_axis=0) as pages:
        if not pages.load([key], [1]).result():
            raise lost
    for index, ((spare, page), layer) in enumerate(zip(layers, expected, strict=True)):
        if not (np.array_equal(page, layer) and np.array_equal(~spare, layer)):
            raise Error(f"layer {index} differs between load and get; this is a bug in gpucache")


def _shaped(contract: EngineBlockContract, pages: NDArray[np.uint8]) -> NDArray[np.generic]:
    if contract.layer_bytes is not None:
        return pages
    items = pages.view(f"u{ITEM_BYTES[contract.dtype]}")
    return items.reshape(-1, 2, contract.block_tokens, contract.kv_heads, contract.head_dim)
