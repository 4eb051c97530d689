"""A fetch between two members over sealed loopback lanes, beside plain threaded sockets.

    python benchmarks/fleet_fetch.py [--size 1GiB] [--block-bytes 2MiB] [--rounds 7] [--packed]

It prints one JSON object of medians, in GB/s. In each round the blocks are put beside one member.
`fetch` is the time until the other has them all, and `load` is a get through that member into the
client's memory. `get` is the same get by the client's own lanes. With `--packed`, `packed_fetch`
is a fetch of the same random bfloat16 values in their packed form, in raw bytes a second.

`cipher` is the rate at which both ends' threads seal at once, with no socket. On loopback the ends
share the cores, so sockets and cipher take turns, and `ceiling` is the rate of both in a row.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fleet_processes import Fleet

import gpucache
from gpucache.base import argtypes, packing
from gpucache.contract import encode
from gpucache.measuring.replay import replay_contract
from gpucache.measuring.rows import gb_per_s
from gpucache.measuring.sockets import PlainSockets
from gpucache.measuring.workload import fill_with_bfloat16
from gpucache.transport.parts import lanes_per_shard
from gpucache.transport.wire import messages
from gpucache.transport.wire.records import Seal

TIMEOUT_S = 60
STEP_BYTES = 1 << 20


def cipher_rate(*ends: np.ndarray) -> float:
    def seal(share: np.ndarray) -> None:
        record, sealed = Seal(bytes(32)).begin(sending=True), np.ones(STEP_BYTES, np.uint8).data
        for start in range(0, share.size, STEP_BYTES):
            record.update([share[start : start + STEP_BYTES].data], sealed)

    shares = [each for end in ends for each in np.array_split(end.reshape(-1), lanes_per_shard())]
    with ThreadPoolExecutor(len(shares)) as threads:
        return gb_per_s(ends[0].nbytes, lambda: list(threads.map(seal, shares)))


def measure(size_bytes: int, block_bytes: int, rounds: int, packed: bool) -> dict[str, float]:
    contract, count = replay_contract(block_bytes), size_bytes // block_bytes
    blocks = fill_with_bfloat16(np.empty(count * block_bytes, np.uint8)).reshape(count, -1)
    found, rates = ~blocks, defaultdict(list)
    with Fleet(2, 3 * size_bytes // 2) as fleet, PlainSockets(found.reshape(-1)) as plain:

        def connect(**options: str) -> gpucache.Client:
            return fleet.enter_context(
                gpucache.connect(fleet.snapshot, timeout=TIMEOUT_S, **options)
            )

        fleet.await_memory()
        far, near = (connect(local=member.address) for member in fleet.members)
        direct = connect(data_path="tcp")
        # A pin whose blocks are never read times the member's part alone.
        (shard,) = near._resources.shards()._local.open_shards()

        def fetch(keys: list[bytes]) -> int:
            terms = {"contract": encode(contract), "keys": b"".join(keys), "wait_ms": 5000}
            terms["packing"] = packing.VERSION
            session = shard.session(None)
            number, answer = shard.take_lease(session, lambda lease: messages.Get(lease, **terms))
            granted = answer.result(TIMEOUT_S).count
            shard.release(session, number)
            return granted

        reads: dict[str, Callable[[list[bytes]], int]] = {
            "fetch": fetch,
            "load": lambda keys: near.cache(contract).get_into(keys, found),
            "get": lambda keys: direct.cache(contract).get_into(keys, found),
        }
        if packed:
            reads["packed_fetch"] = fetch
        for number in range(rounds + 1):
            rates["sockets"].append(plain.get())
            rates["cipher"].append(cipher_rate(blocks, found))
            for name, read in reads.items():
                keys = contract.keys_from_hashes([f"{name} {number} {at}" for at in range(count)])
                far.cache(contract, packed=name == "packed_fetch").put(keys, blocks)
                found[:, 0], began = ~blocks[:, 0], time.perf_counter()
                if read(keys) != count:
                    raise SystemExit(f"a {name} fell short: {near.stats.faults}")
                rates[name].append(blocks.nbytes / (time.perf_counter() - began) / 1e9)
                if read is not fetch and not np.array_equal(found, blocks):
                    raise SystemExit("a block came back with a wrong byte")
                far.cache(contract).invalidate(keys)
    # The first round opens the lanes and maps the segments.
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    shares = {f"{name}_over_sockets": medians[name] / medians["sockets"] for name in reads}
    medians["ceiling"] = 1 / (1 / medians["sockets"] + 1 / medians["cipher"])
    shares["fetch_over_ceiling"] = medians["fetch"] / medians["ceiling"]
    if packed:
        shares["packed_over_raw"] = medians["packed_fetch"] / medians["fetch"]
    return {name: round(figure, 2) for name, figure in (medians | shares).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=argtypes.size, default=1 << 30, metavar="SIZE")
    parser.add_argument("--block-bytes", type=argtypes.size, default=2 << 20, metavar="SIZE")
    parser.add_argument("--rounds", type=argtypes.count(1, 100), default=7)
    parser.add_argument("--packed", action="store_true")
    options = parser.parse_args()
    print(json.dumps(measure(options.size, options.block_bytes, options.rounds, options.packed)))


if __name__ == "__main__":
    main()
