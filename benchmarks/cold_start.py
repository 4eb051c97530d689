"""How long a server takes to load a cold directory, what that costs, and its answers meanwhile.

    python -m benchmarks.cold_start [--blocks 100000 1000000] [--pack-blocks 16 512]

Loading reads only manifests, so the blocks here are tiny. A pack of 16 is what blocks of 2 MiB
give. Memory is the growth of the server's peak resident size over that with an empty directory.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from gpucache.cold.format import Kind
from tests.cold.rig import Place, draft_of, hits
from tests.support.blocks import contract_of

CONTRACT = contract_of(16)


class Unsynced:
    """Enough of an adapter to fill a directory quickly."""

    def __init__(self, root: Path) -> None:
        self._root = root
        for kind in Kind:
            (root / kind.folder).mkdir()

    def put(self, path: str, data: bytes, until: float) -> None:
        (self._root / path).write_bytes(data)

    def size(self, path: str, until: float) -> int:
        return (self._root / path).stat().st_size


def measure(blocks: int, pack_blocks: int) -> dict:
    with tempfile.TemporaryDirectory() as home, Place(Path(home), Path(home, "cold")) as place:
        with place.start(timings=None) as empty:
            empty_bytes = empty.kernel_says("VmHWM")
        adapter = Unsynced(Path(place.location))
        for start in range(0, blocks, pack_blocks):
            keys = [os.urandom(32) for _ in range(min(pack_blocks, blocks - start))]
            draft = draft_of(place.keyring, keys, CONTRACT)
            draft.put_payload(adapter, 0)
            draft.put_manifest(adapter, 0)
        began = time.perf_counter()
        server = place.start(timings=None, loaded=False)
        ready_s, client, lookups = time.perf_counter() - began, server.connect(), []
        while server.cold()["state"] == "loading":
            for _ in range(20):
                asked_at = time.perf_counter()
                client.cache(CONTRACT).lookup(keys)
                lookups.append((time.perf_counter() - asked_at) * 1000)
                time.sleep(0.005)
        loaded_s, cold = time.perf_counter() - began, server.cold()
        assert (cold["blocks"], hits(client, keys, CONTRACT)) == (blocks, len(keys))
        time.sleep(2)  # for the last merge, and a second sync
        return {
            "blocks": blocks,
            "packs": cold["packs"],
            "ready_s": round(ready_s, 2),
            "loaded_s": round(loaded_s, 2),
            "counted_mib": round(cold["catalog_bytes"] / 2**20, 1),
            "peak_growth_mib": round((server.kernel_says("VmHWM") - empty_bytes) / 2**20, 1),
            "lookups_while_loading": len(lookups),
            "lookup_p50_ms": lookups and round(statistics.median(lookups), 2),
            "lookup_max_ms": lookups and round(max(lookups), 2),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--pack-blocks", type=int, nargs="+", default=[16, 512])
    options = parser.parse_args()
    for blocks in options.blocks:
        for pack_blocks in options.pack_blocks:
            print(json.dumps(measure(blocks, pack_blocks)), flush=True)


if __name__ == "__main__":
    main()
