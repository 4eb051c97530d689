"""A command's connection to a server. An engine rides out a server's absence; a command tells."""

import argparse
import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

from gpucache.client.connecting import open_shards
from gpucache.routing.shard import PathChoice
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport import messages

Report = dict[str, Any]


@contextlib.contextmanager
def connected(
    options: argparse.Namespace, data_path: PathChoice = "tcp"
) -> Iterator[ShardedClient]:
    # The command reports faults itself. Without a handler, logging would print each one as well.
    log, silence = logging.getLogger("gpucache"), logging.NullHandler()
    log.addHandler(silence)
    try:
        shards = open_shards(options.address, options.credentials, data_path=data_path)
        with contextlib.closing(shards):
            yield shards
    finally:
        log.removeHandler(silence)


def ask(shards: ShardedClient, request: messages.Message) -> Report:
    """Make an operator's call. Each is answered with the server's status after it."""
    report: Report = json.loads(shards.operate(request, messages.Report).json)
    return report
