"""How real KV packs, and what packing and verifying give or cost on the CPU.

    python benchmarks/packing.py [MODEL ...] [--size 1GiB] [--rounds 5] [--only kv] [--save FILE]

It prints a JSON object a line. Each model reads this project's manual and code, and its KV is cut
into blocks of 16 tokens, in the three orders of axes that engines use. The first model's KV is then
tiled into blocks of 2 MiB, for the room that they take and for the rates, which are medians in GB/s
of raw bytes. `fleet_fetch.py --packed` measures a fetch between members.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpucache.base import argtypes, packing
from gpucache.measuring.buffers import HostBuffers
from gpucache.measuring.rows import in_turns
from gpucache.measuring.workload import TIMEOUT_S, Chain, Workload, await_memory, read_status
from gpucache.testing import EmbeddedServer

ROOT = Path(__file__).parents[1]
TEXTS = ["README.md", "docs/protocol.md", "docs/performance.json", "gpucache/store/blocks.py"]
TOKENS, BLOCK_TOKENS, BLOCK_BYTES = 1024, 16, 2 << 20
SAVED_BYTES = 8 << 20
# The axes are l: layer, k: K or V, h: head, b: block, t: token, d: channel.
ORDERS = {"heads first": "blkhtd", "tokens first": "blkthd", "K beside V": "blhtkd"}


def real_kv(name: str) -> np.ndarray:
    """Its bits, along the axes "lkhbtd". It is computed in float32, as a CPU is slow otherwise."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, parts = AutoTokenizer.from_pretrained(name), []
    for path in TEXTS:
        ids = tokenizer((ROOT / path).read_text(), return_tensors="pt").input_ids[:, :TOKENS]
        with torch.inference_mode():
            layers = model(ids, use_cache=True, logits_to_keep=1).past_key_values.layers
        kv = torch.stack([torch.cat([each.keys, each.values]) for each in layers]).bfloat16()
        whole = kv[:, :, :, : kv.shape[3] // BLOCK_TOKENS * BLOCK_TOKENS]
        parts.append(whole.view(torch.int16).unflatten(3, (-1, BLOCK_TOKENS)).numpy())
    return np.concatenate(parts, axis=3)


def blocks_of(kv: np.ndarray, order: str) -> np.ndarray:
    blocks = np.ascontiguousarray(np.einsum(f"lkhbtd->{order}", kv))
    return blocks.reshape(len(blocks), -1).view(np.uint8)


def escapes(blocks: np.ndarray) -> dict[str, float]:
    counts = np.array([packing.count_escapes(block) for block in blocks])
    return {
        "blocks": len(blocks),
        "escapes_percent": round(100 * counts.sum() / (blocks.size / 2), 4),
        "most_in_a_frame": int(counts.max()),
        "raw_percent": round(100 * (counts.max(axis=1) > packing.MAX_ESCAPES).mean(), 2),
    }


def room(workload: Workload, content: np.ndarray) -> dict[str, float]:
    """Puts twice what memory holds, and counts what stays there and what the bucket takes."""
    blocks, bucket_bytes = {}, {}
    for packed in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            config = f'[cold]\nlocation = "{folder}"'
            with EmbeddedServer(workload.size_bytes, config=config) as server:
                with server.connect(timeout=TIMEOUT_S) as client:
                    cache = client.cache(workload.contract, packed=packed)
                    for half in 2 * np.array_split(content.reshape(workload.blocks, -1), 2):
                        cache.put(Chain(workload).keys[: len(half)], list(half))
                status = read_status(server)
            blocks[packed] = status.blocks
            bucket_bytes[packed] = status.cold.written_bytes / status.cold.written_blocks
    return {
        "memory": round(blocks[True] / blocks[False], 3),
        "bucket": round(bucket_bytes[False] / bucket_bytes[True], 3),
    }


def rates(workload: Workload, content: np.ndarray, path: str) -> dict[str, float]:
    found, figures = np.ones_like(content), {}
    with EmbeddedServer(4 * workload.room_bytes) as server:
        await_memory(server)
        with (
            server.connect(timeout=TIMEOUT_S, data_path=path, verify=False) as trusting,
            server.connect(timeout=TIMEOUT_S, data_path=path) as client,
        ):
            ways = {
                "unverified": HostBuffers(trusting, workload, content, found),
                "verified": HostBuffers(client, workload, content, found),
                "packed": HostBuffers(client, workload, content, found, packed=True),
            }
            for work in ("put", "get"):
                moves = {name: getattr(each, work) for name, each in ways.items()}
                for name, samples in in_turns(work, workload.rounds, moves).samples.items():
                    figures[f"{work} {name}"] = round(statistics.median(samples), 2)
            ways["packed"].check("a packed get")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--size", type=argtypes.size, default=1 << 30, metavar="SIZE")
    parser.add_argument("--rounds", type=argtypes.count(1, 100), default=5)
    parser.add_argument("--only", choices=["kv"])
    parser.add_argument("--save", type=Path, metavar="FILE", help="some KV, for measure.py --kv")
    options, first = parser.parse_args(), None
    for name in options.models:
        kv = real_kv(name)
        first = kv if first is None else first
        for title, order in ORDERS.items():
            print(json.dumps({"model": name, "order": title, **escapes(blocks_of(kv, order))}))
    if options.save:
        blocks = blocks_of(first, ORDERS["tokens first"])
        blocks[:: -(-blocks.size // SAVED_BYTES)].tofile(options.save)
    if options.only is None:
        workload = Workload.of(options.size, BLOCK_BYTES, options.rounds)
        content = np.resize(blocks_of(first, ORDERS["tokens first"]), workload.size_bytes)
        print(json.dumps({"times as many blocks": room(workload, content)}))
        for path in ("shared", "tcp"):
            print(json.dumps({path: rates(workload, content, path)}), flush=True)


if __name__ == "__main__":
    main()
