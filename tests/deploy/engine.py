"""An engine's pod runs this. It saves and loads chains without end, and prints its counts."""

import json
import os
import random
import time

import gpucache

contract = gpucache.EngineBlockContract(
    model="m", revision="r", dtype="float16", layers=2, kv_heads=2, head_dim=32, block_tokens=16
)


def chain(writer, number):
    keys = contract.keys([writer, number] * 32)
    return keys, [random.Random(key).randbytes(contract.block_bytes) for key in keys]


own, counts = int(os.environ["WRITER"]), {"own_hits": 0, "other_hits": 0, "wrong": 0}
with gpucache.connect() as client:
    cache = client.cache(contract)
    while True:
        # The chains are new each second, so a hit on the other engine's has crossed the fleet.
        second = int(time.time()) % 1_000_000
        cache.put(*chain(own, second))
        for kind, writer in (("own_hits", own), ("other_hits", 1 - own)):
            keys, blocks = chain(writer, second - 1)
            found = list(map(bytes, cache.get(keys)))
            counts[kind] += len(found)
            counts["wrong"] += found != blocks[: len(found)]
        stats = client.stats
        seen = {"epoch": stats.epoch, "shared_bytes": stats.shared_bytes_read}
        print(json.dumps(counts | seen), flush=True)
        time.sleep(0.1)
