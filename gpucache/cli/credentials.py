"""`gpucache credentials` issues, renews and revokes credentials in the state directory.

Only `revoke` contacts servers, to send them the list of revocations.
"""

import argparse
import datetime
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpucache.base import argtypes
from gpucache.cli import arguments, operating
from gpucache.client.control_plane import ask_shards
from gpucache.errors import ConfigError, Error, Unavailable, one_line
from gpucache.membership.directory import names_directory, published
from gpucache.membership.opening import open_directory
from gpucache.security import credentials
from gpucache.security.revocations import Revocation, Revocations
from gpucache.security.state_directory import State
from gpucache.transport.wire import messages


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
    revoke = add("revoke", "add to the list of revocations, and send it to the servers", _revoke)
    what = revoke.add_mutually_exclusive_group(required=True).add_argument
    what("name", nargs="?", metavar="IDENTITY", help="every key issued to it here so far")
    what("--certificate", type=argtypes.path, metavar="PATH", help="this one's key, of any CA")
    what("--identity", metavar="IDENTITY", help="the name itself, whatever certificate it shows")
    what("--resend", action="store_true", help="add nothing, and send the list again")
    arguments.add_server_flags(revoke)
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


def _revoke(state: State, options: argparse.Namespace) -> None:
    if options.name is not None:
        revocations = credentials.revoke_issued(state, options.name)
    elif options.certificate:
        revocations = credentials.revoke_certificate(state, options.certificate)
    elif options.resend:
        revocations = Revocations.read(state.revocations_file)
    elif (identity := options.identity) and identity.isprintable() and identity == identity.strip():
        revocations = credentials.revoke(state, Revocation(identity))
    else:
        raise ConfigError(f"{identity!a:.80} is empty, or has an invisible character; correct it")
    print(state.revocations_file, flush=True)
    _send(state, revocations, options)


def _send(state: State, revocations: Revocations, options: argparse.Namespace) -> None:
    """Sends the list to the servers that were named, or else to the state directory's own."""
    named = options.address or os.environ.get("GPUCACHE_ADDRESS")
    if not named and os.path.exists(state.address_file):
        address = str(state.address())
    elif not (address := named or "") and os.path.exists(state.path / "fleet.toml"):
        address = str(state.path / "fleet.toml")
    if not address:
        _print_paths(
            [], "No server was told. Run this again with --resend and the --address of each."
        )
        return
    pem = options.credentials or os.environ.get("GPUCACHE_CREDENTIALS")
    if not pem and os.path.exists(state.credentials_file()):
        pem = str(state.credentials_file())
    try:
        confirmed_by = _ask(address, pem, messages.Revoke(revocations.to_json()))
    except Error as trouble:
        if named or names_directory(address):
            raise Unavailable(
                f"it is listed, but not confirmed ({trouble}); run this again with --resend"
            ) from None
        _print_paths([], "The local server follows that file, and reads it when it starts.")
    else:
        _print_paths([], f"In force on {confirmed_by}.")


def _ask(address: str, pem: str | None, request: messages.Revoke) -> str:
    """Returns the words for who has confirmed, or raises if any server has not."""
    if not names_directory(address):
        where = argparse.Namespace(address=address, credentials=pem)
        with operating.connected(where) as server:
            operating.ask(server, request)
        return address
    directory = open_directory(address)
    with operating.quiet():
        calls = [(member, request) for member in published(directory).shards]
        answers = ask_shards(calls, directory, pem)
    if failed := {name: each for name, each in answers.items() if isinstance(each, Error)}:
        raise Unavailable(f"by {', '.join(failed)}: {next(iter(failed.values()))}")
    return "every shard"


def _print_paths(paths: Iterable[Path], advice: str) -> None:
    """Keeps the advice off stdout, so that a script can read the paths from there."""
    for path in paths:
        print(path)
    print(advice, file=sys.stderr)
