"""Connects a command to a server or a fleet.

An engine's client treats a missing server as a miss. A command's calls raise an error instead.
"""

import argparse
import contextlib
import logging
import os
from collections.abc import Iterator

from gpucache.client.connecting import open_shards
from gpucache.errors import ConfigError
from gpucache.membership.directory import names_directory
from gpucache.routing.shard_connection import PathChoice
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.addresses import StateDirectory
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report


def directory_named(options: argparse.Namespace) -> str | None:
    """Returns the fleet's directory, or None if the command is meant for a single server."""
    if address := options.address or os.environ.get("GPUCACHE_ADDRESS"):
        return address if names_directory(address) else None
    state = StateDirectory.default()
    has_only_a_fleet = not state.address_file.exists() and (state.path / "fleet.toml").exists()
    return str(state.path / "fleet.toml") if has_only_a_fleet else None


def directory(options: argparse.Namespace) -> str:
    if (found := directory_named(options)) is None:
        raise ConfigError(
            "no fleet is named; give --address, or set GPUCACHE_ADDRESS, to its snapshot's path "
            "(such as ./fleet.toml) or URL"
        )
    return found


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps the client's warnings off stderr, because the command reports each fault itself."""
    log, silence = logging.getLogger("gpucache"), logging.NullHandler()
    log.addHandler(silence)
    try:
        yield
    finally:
        log.removeHandler(silence)


@contextlib.contextmanager
def connected(
    options: argparse.Namespace, data_path: PathChoice = "tcp"
) -> Iterator[ShardedClient]:
    with quiet():
        shards = open_shards(options.address, options.credentials, data_path=data_path)
        with contextlib.closing(shards):
            yield shards


def ask(shards: ShardedClient, request: messages.Message) -> Status:
    """Makes an operator's call, and returns the server's status after it."""
    return from_report(shards.operate(request, messages.Report))
