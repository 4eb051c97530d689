"""One process puts synthetic blocks into a server over TCP, and another gets them.

Only checksums come back from each, and they must be equal. It needs no GPU and reports no timing.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gpucache
from gpucache.testing import EmbeddedServer

BLOCKS = {1: 8, 4096: 256, 65_537: 64, (9 << 20) + 1: 3}  # This maps a size to a count.
TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class Side:
    """What the writer or the reader saw: a checksum for each key, and its bytes over TCP."""

    pid: int
    checksums: dict[bytes, str]
    tcp_bytes: int


def chains() -> Iterator[tuple[gpucache.EngineBlockContract, list[bytes]]]:
    for size_bytes, count in BLOCKS.items():
        contract = gpucache.EngineBlockContract(
            model=f"synthetic/{size_bytes}",
            revision="1",
            dtype="uint8",
            layers=1,
            kv_heads=1,
            head_dim=1,
            block_tokens=1,
            layer_bytes=[size_bytes],
        )
        yield contract, contract.keys(range(count))


def write(address: str, credentials: Path) -> Side:
    rng, checksums = random.Random(0), {}
    with gpucache.connect(address, credentials, timeout=TIMEOUT_S, data_path="tcp") as client:
        for contract, keys in chains():
            blocks = [rng.randbytes(contract.block_bytes) for _ in keys]
            client.cache(contract).put(keys, blocks)
            for key, block in zip(keys, blocks, strict=True):
                checksums[key] = hashlib.sha256(block).hexdigest()
        return Side(os.getpid(), checksums, client.stats.payload_bytes_sent)


def read(address: str, credentials: Path) -> Side:
    checksums = {}
    with gpucache.connect(address, credentials, timeout=TIMEOUT_S, data_path="tcp") as client:
        for contract, keys in chains():
            for key, block in zip(keys, client.cache(contract).get(keys), strict=False):
                checksums[key] = hashlib.sha256(block).hexdigest()
        return Side(os.getpid(), checksums, client.stats.payload_bytes_received)


def complaints(writer: Side, reader: Side) -> Iterator[str]:
    if missing := writer.checksums.keys() - reader.checksums.keys():
        yield f"blocks that the reader did not get: {len(missing)}"
    if wrong := reader.checksums.items() - writer.checksums.items():
        yield f"blocks whose checksums differ: {len(wrong)}"
    total_bytes = sum(size_bytes * count for size_bytes, count in BLOCKS.items())
    for name, side in (("writer", writer), ("reader", reader)):
        if side.tcp_bytes != total_bytes:
            yield f"the {name} moved {side.tcp_bytes} of {total_bytes} bytes over TCP"


def in_new_process(role: Callable[[str, Path], Side], server: EmbeddedServer) -> Side:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(role, server.address, server.credentials).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with EmbeddedServer("128MiB") as server:
        writer, reader = in_new_process(write, server), in_new_process(read, server)
    for name, side in (("writer", writer), ("reader", reader)):
        of_all = hashlib.sha256("".join(side.checksums.values()).encode()).hexdigest()
        print(
            f"{name}: process {side.pid}, {len(side.checksums)} blocks, "
            f"{side.tcp_bytes} bytes over TCP, sha256 {of_all}"
        )
    if found := list(complaints(writer, reader)):
        sys.exit("FAILED: " + "; ".join(found))
    print("every checksum is equal")


if __name__ == "__main__":
    try:
        main()
    except gpucache.Error as error:
        sys.exit(f"FAILED: {error}")
