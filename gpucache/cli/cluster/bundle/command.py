"""Makes what is missing of a fleet's CA, credentials and first snapshot, and writes its bundles.

A second run keeps all of those, so it may be repeated after a failure or with a longer list.
"""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

from gpucache.base import argtypes
from gpucache.base.files import write_atomically
from gpucache.cli.cluster.bundle.config import ENGINE, common_settings, config_of
from gpucache.cli.cluster.bundle.hosts import read_hosts
from gpucache.cold.keyring import Keyring, key_file_of
from gpucache.errors import ConfigError
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.membership.snapshot import Member, Snapshot
from gpucache.membership.snapshot_text import to_text
from gpucache.security.state_directory import State
from gpucache.transport.control.tls import read_pem

_INSTALLED = Path("/etc/gpucache")  # This is where install.sh puts a bundle's files.
_SNAPSHOT = "fleet.toml"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=_bundle)
    add = parser.add_argument
    add("hosts", type=argtypes.path, metavar="HOSTS", help="a file with one HOST[:PORT] a line")
    add(
        "--state-dir",
        type=argtypes.path,
        required=True,
        metavar="DIR",
        help="gets the fleet's CA, and bundles/HOST for each machine",
    )
    add("--host-memory", type=argtypes.size, metavar="SIZE", help="room for blocks on each machine")
    add("--config", type=argtypes.path, metavar="FILE", help="more settings, for every machine")
    add(
        "--membership",
        metavar="DIRECTORY",
        help="a path or URL that every machine can read; default: each gets a copy of the snapshot",
    )


def _bundle(options: argparse.Namespace) -> None:
    members = read_hosts(options.hosts)
    common = common_settings(options.config, options.host_memory)
    state = State(options.state_dir.absolute())
    bundles = state.path / "bundles"
    directory = open_directory(options.membership or state.path / _SNAPSHOT)
    shared = options.membership and (
        options.membership if "://" in options.membership else directory.location
    )
    with state.locked():
        state.make_authority()
        if directory.read() is None:
            if bundles.exists():
                raise ConfigError(
                    f"there is no snapshot at {directory.location}, but {bundles} is a fleet's "
                    "already; give the same --membership as before, or delete that folder to "
                    "start a new fleet"
                )
            directory._publish(Snapshot(1, members))  # A new fleet needs no fence.
        snapshot = published(directory)
        files = _common_files(state) | ({} if shared else {_SNAPSHOT: to_text(snapshot)})
        for member in members:
            print(_write(bundles / member.name, files | _own_files(state, member, shared, common)))
        for folder in sorted(set(bundles.iterdir()) - {bundles / each.name for each in members}):
            print(f"{folder} is for no machine of this list; delete it, and do not install it.")
        _propose_change(state, shared or directory.location, snapshot, members)


def _propose_change(
    state: State, location: str, current: Snapshot, members: Sequence[Member]
) -> None:
    """The operator applies it, since its fence needs the new machines to be running."""
    weights = {each.name: each.weight for each in current.shards}
    weighted = (replace(each, weight=weights.get(each.name, 1)) for each in members)
    if (wanted := Snapshot(current.epoch + 1, weighted)).shards == current.shards:
        return
    batch = _write(state.path, {"next.toml": to_text(wanted)}) / "next.toml"
    words = batch, "--address", location, "--credentials", state.credentials_file()
    print(f"Epoch {current.epoch} has other shards. Install the new machines, and then run:")
    print(f"  gpucache cluster apply {shlex.join(map(str, words))}")


def _common_files(state: State) -> dict[str, bytes]:
    if not (engine := state.credentials_file(ENGINE)).exists():
        state.issue(ENGINE)
        _note_new_key(ENGINE, state.path / "bundles")
    fixed = resources.files(__package__)
    return {name: (fixed / name).read_bytes() for name in ("install.sh", "gpucache.service")} | {
        "engine.pem": read_pem(engine),
        "cold.key": Keyring.read_or_create(key_file_of(state.path)).to_json(),
    }


def _own_files(state: State, member: Member, shared: str | None, common: str) -> dict[str, bytes]:
    if not (credentials := state.shard_credentials_file(member.name)).exists():
        state.issue_shard(member.name)
        _note_new_key(member.name, state.path / "bundles" / member.name)
    variables = {
        "GPUCACHE_ADDRESS": shared or _INSTALLED / _SNAPSHOT,
        "GPUCACHE_LOCAL": member.address,
        "GPUCACHE_CREDENTIALS": _INSTALLED / "engine.pem",
    }
    lines = (f"{name}={shlex.quote(str(value))}\n" for name, value in variables.items())
    return {
        "shard.pem": read_pem(credentials),
        "config.toml": config_of(member, shared or _SNAPSHOT, common).encode(),
        "engine.env": "".join(lines).encode(),
    }


def _note_new_key(name: str, earlier_bundles: Path) -> None:
    if earlier_bundles.exists():
        print(f"{name} has a new key, since its last one was revoked or deleted.")


def _write(folder: Path, files: Mapping[str, bytes]) -> Path:
    try:
        for name, data in files.items():
            write_atomically(folder / name, data)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
    return folder
