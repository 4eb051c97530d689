"""`gpucache credentials` issues, renews and revokes credentials in the state directory.

Only `revoke`, which has a module of its own, contacts servers.
"""

import argparse
import datetime
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpucache.base import argtypes
from gpucache.cli import arguments, revoke
from gpucache.errors import one_line
from gpucache.security import credentials
from gpucache.security.state_directory import State


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, summary: str, act: object) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        action.set_defaults(act=act)
        arguments.add_state_flag(action)
        return action

    add("init", "make a CA if there is none, and print the path of the default identity", _init)
    issue = add("issue", "write a PEM file for a new identity, and print its path", _issue)
    issue.add_argument("identity", metavar="IDENTITY", help="the name that the ACL knows it by")
    issue.add_argument(
        "--days", type=argtypes.count(1, 3650), metavar="N", help="its life; default: 3650"
    )
    shard = add("issue-shard", "write a PEM file for a shard, and print its path", _issue_shard)
    shard.add_argument("name", metavar="NAME", help="its name in the fleet")
    arguments.add_json_flag(add("list", "show what was issued, and what is revoked", _list))
    renew = add("renew", "put a new key and certificate in a file, and print its path", _renew)
    renew.add_argument("name", metavar="NAME", help="an identity, or a shard")
    about_revoke = "add to the list of revocations, and send it to the servers"
    revoke.configure(add("revoke", about_revoke, revoke.run))
    rotate = add("rotate", "begin to replace the CA, and print the files to hand out", _rotate)
    rotate.add_argument("--finish", action="store_true", help="stop trusting the earlier CA")


def run(options: argparse.Namespace) -> None:
    options.act(State((options.state_dir or State.default().path).absolute()), options)


def _init(state: State, _: argparse.Namespace) -> None:
    with state.locked():
        state.make_authority()
    print(state.credentials_file())


def _issue(state: State, options: argparse.Namespace) -> None:
    lifetime = datetime.timedelta(days=options.days) if options.days else None
    _print_paths(
        [state.issue(options.identity, lifetime)],
        f'The server admits it once an [[acl]] entry has identity = "{options.identity}".',
    )


def _issue_shard(state: State, options: argparse.Namespace) -> None:
    _print_paths(
        [state.issue_shard(options.name)],
        "Copy it to the shard's machine, for gpucache-server --credentials.",
    )


def _list(state: State, options: argparse.Namespace) -> None:
    if not os.path.exists(state.revocations_file):
        state.require_authority()
    rows = credentials.listing(state)
    ca = state.authority(out_of_date_ok=True) if os.path.exists(state.ca_file) else None
    expires = ca.certificate.not_valid_after_utc if ca else None
    if options.json:
        authority = {"expires": expires, "rotating": bool(ca.overlap)} if ca else None
        print(msgspec.json.encode({"ca": authority, "credentials": rows}).decode())
        return
    table = [("NAME", "KIND", "STANDING", "EXPIRES", "KEY")]
    for row in rows:
        until = f"{row.expires:%Y-%m-%d}" if row.expires else "-"
        table.append((one_line(row.name), row.kind, row.standing, until, (row.key or "any")[:16]))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if ca:
        rotation = " A rotation is under way." if ca.overlap else ""
        print(f"\nThe CA lasts until {expires:%Y-%m-%d}.{rotation}")


def _renew(state: State, options: argparse.Namespace) -> None:
    _print_paths(
        credentials.renew(state, options.name), "Copy it over the old one, which stays valid."
    )


def _rotate(state: State, options: argparse.Namespace) -> None:
    if options.finish:
        advice = "Copy each over the old one. Whoever has its file no longer trusts the earlier CA."
        _print_paths(credentials.finish_rotation(state), advice)
    else:
        advice = "Copy each over the old one, in any order. Then run this again with --finish."
        _print_paths(credentials.rotate(state), advice)
        if names := ", ".join(credentials.left_behind(state)):
            _print_paths(
                [], f"The files of {one_line(names)} are not here: issue them again before that."
            )


def _print_paths(paths: Iterable[Path], advice: str) -> None:
    """Keeps the advice off stdout, so that a script can read the paths from there."""
    for path in paths:
        print(path)
    print(advice, file=sys.stderr)
