"""`gpucache cluster up` runs a fleet of child processes, which end when this one does.

A pool of threads starts the shards. The main thread then waits for a signal.
"""

import argparse
import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from gpucache.base import argtypes
from gpucache.base.sizes import Size
from gpucache.cli import arguments, operating
from gpucache.client.control_plane import ControlPlane
from gpucache.errors import ConfigError, Unavailable
from gpucache.membership.opening import open_directory
from gpucache.membership.snapshot import Member
from gpucache.memory.headroom import Headroom, headroom
from gpucache.security.state_directory import State
from gpucache.server.memory_plan import plan_memory
from gpucache.server.settings import Settings
from gpucache.testing._members import start_member

MAX_SHARDS = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=_up)
    add = parser.add_argument
    add("--shards", type=argtypes.count(1, MAX_SHARDS), required=True, metavar="N")
    arguments.add_state_flag(parser)
    add(
        "--host-memory",
        type=argtypes.size,
        metavar="SIZE",
        help="room for blocks in each shard; default: a quarter of what is free, between them",
    )


def _up(options: argparse.Namespace) -> None:
    state = State((options.state_dir or State.default().path).absolute())
    # The path is written into config files and on the ready line.
    if not str(state.path).isprintable():
        raise ConfigError(f"{state.path} has an unprintable character; give another --state-dir")
    room_bytes = _room_bytes(options.host_memory, options.shards)
    snapshot = state.path / "fleet.toml"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), state.locked(), contextlib.ExitStack() as running:
        # Reading the snapshot here reports a damaged one once, and not once for every shard.
        open_directory(snapshot).read()
        state.make_authority()
        # Without a single server's address, clients use this fleet by default.
        state.address_file.unlink(missing_ok=True)

        def start(name: str) -> tuple[Member, int]:
            server = running.enter_context(start_member(state, name, snapshot, room_bytes))
            return Member(name, server.address), server.pid

        names = [f"shard-{number}" for number in range(1, options.shards + 1)]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            pids = dict(pool.map(start, names))
        with operating.quiet():
            change = ControlPlane(snapshot, state.credentials_file()).apply_membership(pids)
        for name, why in change.untold.items():
            raise Unavailable(f"{name} did not join: {why}")
        for member, pid in pids.items():
            print(f"{member.name} at {member.address}, pid {pid}", file=sys.stderr)
        print(f"ready {snapshot}", flush=True)
        while True:
            signal.pause()


def _room_bytes(asked_bytes: Size | None, shards: int) -> int:
    """Divides the free memory between the shards, since each would count all of it as its own."""
    free = headroom()
    part = Headroom(free.size_bytes // shards, f"{free.source} for each of {shards} shards")
    return plan_memory(Settings(host_memory=asked_bytes), part, is_member=True).limits["host"]
