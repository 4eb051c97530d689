"""`gpucache cold` collects orphans, repairs damage and changes keys, in the store and the key file.

It needs no running server.
"""

import argparse
import dataclasses
import json
import os
import time
from pathlib import Path

from gpucache.base import argtypes
from gpucache.base.sizes import format_size
from gpucache.cli import arguments
from gpucache.cold import orphans
from gpucache.cold.faults import ColdFault
from gpucache.cold.keyring import Keyring, key_file_of
from gpucache.cold.repair import Repair
from gpucache.cold.stores.interface import Adapter, delete_verified
from gpucache.cold.stores.opening import open_adapter
from gpucache.errors import ConfigError, Unavailable
from gpucache.server import settings

_GRACE_S = 86400
_COPY = "Copy it to every shard; a running one reads it within a minute."


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, act, summary in (
        ("orphans", _orphans, "list or delete objects that no shard will read or reclaim"),
        ("repair", _repair, "delete damaged objects, and the packs that they could bring back"),
        ("make-key", _make_key, "make the key file ahead of the first start"),
        ("rotate-key", _rotate_key, "add a key, which seals all packs from then on"),
        ("retire-keys", _retire_keys, "drop all keys but the newest, and so the packs under them"),
    ):
        action = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        action.set_defaults(act=act, cold=None)
        action.add_argument("--config", type=argtypes.path, metavar="FILE", help="the server's")
        arguments.add_state_flag(action)
        action.add_argument(
            "--key-file", type=argtypes.path, metavar="FILE", help="default: the server's"
        )
    for name in ("orphans", "repair"):
        actions.choices[name].add_argument("--cold", metavar="PLACE", help="as given to the server")
    _add_orphan_flags(actions.choices["orphans"])
    actions.choices["repair"].add_argument("--dry-run", action="store_true", help="only list them")


def _add_orphan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grace",
        type=argtypes.count(0, 10 * 365 * 86400),
        default=_GRACE_S,
        metavar="SECONDS",
        help="spare what is younger; default: %(default)s",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="only list them; the default")
    mode.add_argument("--delete", action="store_true", help="delete them")
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    loaded = settings.load(
        options.config, is_server=False, state_dir=options.state_dir, cold=options.cold
    )
    key_file = options.key_file or loaded.cold.key_file or key_file_of(loaded.state_dir)
    options.act(options, loaded.cold, key_file)


def _opened(cold: settings.ColdSettings, key_file: Path) -> tuple[Adapter, Keyring]:
    if cold.location is None:
        raise ConfigError("no cold tier is named; give the server's --cold or --config")
    if "://" not in cold.location and not os.path.isdir(cold.location):
        raise ConfigError(f"there is no directory {cold.location}; give the server's --cold")
    keyring = Keyring.read(key_file)
    return open_adapter(cold.location, cold.size, cold.endpoint), keyring


def _repair(options: argparse.Namespace, cold: settings.ColdSettings, key_file: Path) -> None:
    repair = Repair(*_opened(cold, key_file), cold.timeout_seconds)
    try:
        plan = repair.plan()
        for path in plan.damaged:
            print(f"{path}  damaged")
        if not options.dry_run:
            repair.apply(plan)
    except ColdFault as fault:
        raise Unavailable(
            f"stopped ({fault.trouble}): {fault}; mend that, and run this again"
        ) from None
    if not plan.damaged:
        print("Nothing is damaged.")
        return
    lost = "every pack" if plan.flushes_all else f"{len(plan.covered):,} sound packs"
    outcome = "Would delete" if options.dry_run else "Deleted"
    print(f"{outcome} {len(plan.damaged):,} damaged objects, and {lost} that they could apply to.")
    if not options.dry_run:
        print("Running shards notice within a minute.")


def _orphans(options: argparse.Namespace, cold: settings.ColdSettings, key_file: Path) -> None:
    adapter, keyring = _opened(cold, key_file)
    found = []
    try:
        for orphan in orphans.find(adapter, keyring, options.grace, cold.timeout_seconds):
            if options.delete:
                delete_verified(adapter, orphan.path, time.monotonic() + cold.timeout_seconds)
            if not options.json:
                print(f"{orphan.path}  {format_size(orphan.size_bytes)}  {orphan.why}")
            found.append(orphan)
    except ColdFault as fault:
        raise Unavailable(
            f"stopped after {len(found)} orphans ({fault.trouble}): {fault}; mend that, and run "
            "this again"
        ) from None
    size_bytes = sum(orphan.size_bytes for orphan in found)
    if options.json:
        listed = [dataclasses.asdict(orphan) for orphan in found]
        print(json.dumps({"deleted": options.delete, "size_bytes": size_bytes, "orphans": listed}))
    else:
        outcome = "deleted" if options.delete else "none deleted without --delete"
        print(f"{len(found):,} orphans, {format_size(size_bytes)}: {outcome}")


def _make_key(_: argparse.Namespace, cold: settings.ColdSettings, key_file: Path) -> None:
    if os.path.lexists(key_file):
        raise ConfigError(f"{key_file} exists already; use it, or rotate-key")
    Keyring.read_or_create(key_file)
    print(key_file)


def _rotate_key(_: argparse.Namespace, cold: settings.ColdSettings, key_file: Path) -> None:
    keyring = Keyring.read(key_file).rotated()
    keyring.save(key_file)
    print(f"{key_file} now seals with key {keyring.newest}. {_COPY}")


def _retire_keys(_: argparse.Namespace, cold: settings.ColdSettings, key_file: Path) -> None:
    keyring = Keyring.read(key_file).without_old_keys()
    keyring.save(key_file)
    print(f"{key_file} now opens only packs under key {keyring.newest}. {_COPY}")
    print("Then gpucache cold orphans --delete removes the other packs.")
