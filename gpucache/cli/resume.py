"""`gpucache resume` has a suspended server put its blocks back on the GPUs."""

import argparse
import json

from gpucache.cli import operating, suspend
from gpucache.client import suspending
from gpucache.transport.wire.status import from_json_object


def configure(parser: argparse.ArgumentParser) -> None:
    suspend.add_flags(parser)


def run(options: argparse.Namespace) -> None:
    with operating.connected(options) as shards:
        report = suspending.resume(shards, options.timeout)
    tiers = from_json_object(report).tiers
    blocks = sum(tier.blocks for name, tier in tiers.items() if name != "host")
    print(json.dumps(report) if options.json else f"Serving, with {blocks:,} blocks on the GPUs.")
