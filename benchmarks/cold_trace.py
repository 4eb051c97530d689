"""A trace's hit rate with little memory, without and with a cold directory.

python -m benchmarks.cold_trace TRACE [--memory-blocks 8192] [--block-bytes 4096]
"""

import argparse
import json
import tempfile
from pathlib import Path

from gpucache.measuring.replay import TRACE_BLOCK_TOKENS, Replay, replay_contract
from gpucache.measuring.trace import read_trace
from gpucache.measuring.workload import read_status
from gpucache.testing import EmbeddedServer


def replayed(options: argparse.Namespace, cold: str | None) -> dict[str, object]:
    with (
        EmbeddedServer(options.memory_blocks * options.block_bytes, cold=cold) as server,
        server.connect() as client,
    ):
        replay = Replay(client.cache(replay_contract(options.block_bytes)))
        for ids in read_trace(options.trace, TRACE_BLOCK_TOKENS):
            replay.send(ids)
        report = replay.report(client.stats)
        kept = {name: report[name] for name in ("blocks", "hit_rate", "corrupt_blocks", "faults")}
        tier = read_status(server).cold
        return kept | {"cold": tier and {"packs": tier.packs, "lost_blocks": tier.lost_blocks}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--memory-blocks", type=int, default=8192)
    parser.add_argument("--block-bytes", type=int, default=4096)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for cold in (directory, None):
            print(json.dumps(replayed(options, cold)), flush=True)


if __name__ == "__main__":
    main()
