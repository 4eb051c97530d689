"""`gpucache credentials revoke` says what a revocation costs, lists it, and tells the servers."""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpucache.base import argtypes
from gpucache.base.sizes import format_size
from gpucache.cli import arguments, operating
from gpucache.client.control_plane import ask_shards
from gpucache.errors import ConfigError, Error, Unavailable, one_line
from gpucache.membership.directory import names_directory, published
from gpucache.membership.opening import open_directory
from gpucache.security import credentials
from gpucache.security.revocations import Revocation, Revocations
from gpucache.security.state_directory import State
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report

_RULE = "a server empties the memory of a tenant if a revoked identity has mapped it"


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("name", nargs="?", metavar="IDENTITY", help="every key issued to it here so far")
    what("--certificate", type=argtypes.path, metavar="PATH", help="this one's key, of any CA")
    what("--identity", metavar="IDENTITY", help="the name itself, whatever certificate it shows")
    what("--resend", action="store_true", help="add nothing, and send the list again")
    parser.add_argument("--dry-run", action="store_true", help="only say what it would cost")
    arguments.add_server_flags(parser)


def run(state: State, options: argparse.Namespace) -> None:
    added = _asked_for(state, options)
    listed = Revocations.read(state.revocations_file, missing_ok=not options.resend)
    named = options.address or os.environ.get("GPUCACHE_ADDRESS")
    address, pem = named or _own_address(state), _operator(state, options)
    answers = _ask(address, pem, messages.Status()) if address else {}
    costs = list(_costs(answers, listed.revoked, added))
    if options.dry_run:
        for each in added:
            what = f"the key {each.key[:16]}" if each.key else "every key"
            print(one_line(f"Would revoke {what} of {each.identity}."))
        print(*costs or ["No blocks would be lost."], "Nothing was changed.", sep="\n")
        return
    for line in costs:
        print(line, file=sys.stderr)
    revocations = credentials.revoke(state, *added) if added else listed
    print(state.revocations_file, flush=True)
    print(_send(revocations, address, pem, is_named=bool(named)), file=sys.stderr)


def _asked_for(state: State, options: argparse.Namespace) -> list[Revocation]:
    if options.name is not None:
        return credentials.revocations_of_issued(state, options.name)
    if options.certificate:
        return [credentials.revocation_of_certificate(options.certificate)]
    if options.resend:
        return []
    if (identity := options.identity) and identity.isprintable() and identity == identity.strip():
        return [Revocation(identity)]
    raise ConfigError(f"{identity!a:.80} is empty, or has an invisible character; correct it")


def _own_address(state: State) -> str | None:
    if os.path.exists(state.address_file):
        return str(state.address())
    return str(snapshot) if os.path.exists(snapshot := state.path / "fleet.toml") else None


def _operator(state: State, options: argparse.Namespace) -> str | None:
    own = str(state.credentials_file()) if os.path.exists(state.credentials_file()) else None
    return options.credentials or os.environ.get("GPUCACHE_CREDENTIALS") or own


def _costs(
    answers: Mapping[str, Status | Error], listed: Sequence[Revocation], added: Sequence[Revocation]
) -> Iterator[str]:
    """A server retires every segment that it ever handed to an identity that it finds revoked."""
    at_risk: dict[tuple[str, str, bool], dict[str, int]] = defaultdict(dict)
    unknown = []
    for server, status in answers.items():
        if isinstance(status, Error) or status.tenants_that_map is None:
            unknown.append(server)
            continue
        is_behind = status.security.revocations < len(listed)
        new = [*listed, *added] if is_behind else [each for each in added if each not in listed]
        attached = {each.name.rpartition("/")[0] for each in status.holders if each.attached}
        for identity in dict.fromkeys(each.identity for each in new):
            name = status.tenants_that_map.get(identity, "")
            if (own := status.tenants.get(name)) and (held := own.held_bytes + own.gpu_held_bytes):
                at_risk[identity, name, identity in attached][server] = held
    for (identity, name, is_attached), sizes in at_risk.items():
        why = f"since {identity} maps it" if is_attached else f"if {identity} has ever mapped it"
        yield one_line(
            f"This empties the memory of the tenant {name}, {why}: "
            f"{format_size(sum(sizes.values()))} on {', '.join(sizes)}."
        )
    if unknown or not answers:
        where = f" on {', '.join(unknown)}" if unknown else ""
        yield one_line(f"The cost{where} is not known: {_RULE}.")


def _send(revocations: Revocations, address: str | None, pem: str | None, *, is_named: bool) -> str:
    """Returns the outcome in words, or raises if a server that must confirm has not."""
    if address is None:
        return "No server was told. Run this again with --resend and the --address of each."
    answers = _ask(address, pem, messages.Revoke(revocations.to_json()))
    if not (failed := {name: each for name, each in answers.items() if isinstance(each, Error)}):
        return f"In force on {'every shard' if names_directory(address) else address}."
    if not (is_named or names_directory(address)):
        return "The local server follows that file, and reads it when it starts."
    by = "" if address in failed else f"by {', '.join(failed)}: "
    raise Unavailable(
        f"it is listed, but not confirmed ({by}{next(iter(failed.values()))}); run this again "
        "with --resend"
    )


def _ask(address: str, pem: str | None, request: messages.Message) -> dict[str, Status | Error]:
    """Each shard's answer by its name. One server's, or an unread snapshot's, is by `address`."""
    try:
        if not names_directory(address):
            with operating.connected(argparse.Namespace(address=address, credentials=pem)) as one:
                return {address: operating.ask(one, request)}
        directory = open_directory(address)
        with operating.quiet():
            calls = [(member, request) for member in published(directory).shards]
            answers = ask_shards(calls, directory, pem)
    except Error as trouble:
        return {address: trouble}
    return {name: e if isinstance(e, Error) else from_report(e) for name, e in answers.items()}
