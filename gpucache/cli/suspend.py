"""`gpucache suspend` has a server free its GPU memory, and keep the blocks in host memory."""

import argparse
import json

from gpucache.base import argtypes
from gpucache.base.sizes import format_size
from gpucache.cli import arguments, operating
from gpucache.client import suspending
from gpucache.transport.wire.status import from_json_object


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument(
        "--no-checkpoint",
        action="store_true",
        help="quicker, but the server's CUDA contexts stay on the GPUs",
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)
    parser.add_argument(
        "--timeout",
        type=argtypes.count(1, suspending.MAX_TIMEOUT_S),
        default=suspending.DEFAULT_TIMEOUT_S,
        metavar="SECONDS",
        help="after this long the server undoes what it has done; default: %(default)s",
    )


def run(options: argparse.Namespace) -> None:
    with operating.connected(options) as shards:
        report = suspending.suspend(shards, options.timeout, not options.no_checkpoint)
    status = from_json_object(report)
    suspension = status.suspension
    contexts = "are off the GPUs too" if suspension.checkpointed else "stay on the GPUs"
    summary = (
        f"Suspended: {format_size(suspension.released_bytes)} of GPU memory is free, and "
        f"carriers hold {format_size(status.budget.carrier_bytes)}. The contexts {contexts}."
    )
    print(json.dumps(report) if options.json else summary)
