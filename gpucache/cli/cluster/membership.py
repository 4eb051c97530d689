"""`gpucache cluster init`, `show` and `apply`, which publish and print a fleet's snapshot."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from gpucache.base import argtypes
from gpucache.cli import arguments, operating
from gpucache.cli.status.fleet import describe
from gpucache.client.control_plane import ControlPlane
from gpucache.errors import ConfigError, one_line
from gpucache.membership.change import MembershipChange
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.membership.snapshot import Member
from gpucache.membership.snapshot_text import MAX_TEXT_BYTES, proposal_from_text, to_text

_WARNINGS_SHOWN = 8


def configure_init(parser: argparse.ArgumentParser) -> None:
    _configure_batch(parser)
    parser.set_defaults(act=_init, dry_run=False)


def configure_apply(parser: argparse.ArgumentParser) -> None:
    _configure_batch(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="only check it, and tell what share of keys moves"
    )
    parser.set_defaults(act=_apply)


def configure_show(parser: argparse.ArgumentParser) -> None:
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)
    parser.set_defaults(act=_show)


def _configure_batch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "batch", type=argtypes.path, metavar="FILE", help="TOML, with a [[shard]] for every shard"
    )
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)


def _show(options: argparse.Namespace) -> None:
    snapshot = ControlPlane(operating.directory(options)).snapshot()
    print(json.dumps(describe(snapshot)) if options.json else to_text(snapshot).decode().rstrip())


def _init(options: argparse.Namespace) -> None:
    epoch, members = _read_batch(options.batch)
    directory = open_directory(operating.directory(options))
    current, epoch = directory.read(), epoch or 1
    if current is not None and (current.epoch, current.shards) != (epoch, members):
        raise ConfigError(
            f"{directory.location} has a fleet already, at epoch {current.epoch}; change it with "
            "gpucache cluster apply"
        )
    _change(options, members, epoch)


def _apply(options: argparse.Namespace) -> None:
    epoch, members = _read_batch(options.batch)
    # This raises if nothing is published, so that a mistyped path does not start a new fleet.
    published(open_directory(operating.directory(options)))
    _change(options, members, epoch)


def _read_batch(path: Path) -> tuple[int | None, tuple[Member, ...]]:
    try:
        with path.open("rb") as file:
            return proposal_from_text(file.read(MAX_TEXT_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read the list of shards {path}: {error.strerror}") from None


def _change(options: argparse.Namespace, members: tuple[Member, ...], epoch: int | None) -> None:
    plane = ControlPlane(operating.directory(options), options.credentials)
    with operating.quiet():
        change = plane.apply_membership(members, epoch=epoch, dry_run=options.dry_run)
    if options.json:
        outcome = {"changed": change.before != change.after, "dry_run": options.dry_run}
        outcome_of_keys = {"moved_share": change.moved_share, "untold": change.untold}
        print(json.dumps(describe(change.after) | outcome | outcome_of_keys))
        return
    print(*_in_words(change, dry_run=options.dry_run), sep="\n", flush=True)
    for name, why in list(change.untold.items())[:_WARNINGS_SHOWN]:
        print(one_line(f"{name} has not been told: {why}"), file=sys.stderr)
    if len(change.untold) > _WARNINGS_SHOWN:
        print(f"Nor have {len(change.untold) - _WARNINGS_SHOWN} more.", file=sys.stderr)


def _in_words(change: MembershipChange, *, dry_run: bool) -> Iterator[str]:
    before, after = change.before, change.after
    if before == after:
        yield f"Epoch {after.epoch} has these shards already."
        return
    old = {each.name: each for each in (before.shards if before else ())}
    for member in after.shards:
        if (was := old.pop(member.name, None)) != member:
            yield f"{'change' if was else 'add':7}{_named(member)}"
    for member in old.values():
        yield f"remove {_named(member)}"
    verb, moves = ("would be", "would move") if dry_run else ("is", "moved")
    moved = f"; {change.moved_share:.1%} of the keys {moves}" if before else ""
    yield f"Epoch {after.epoch} {verb} published{moved}."


def _named(member: Member) -> str:
    return f"{member.name} at {member.address}, weight {member.weight}"
