"""`gpucache flush` removes a tenant's, a namespace's or a model's blocks from every shard."""

import argparse
import json
import time
from typing import Any

from gpucache.cli import arguments, operating
from gpucache.client.connecting import DEFAULT_TIMEOUT_S
from gpucache.client.control_plane import ask_shards
from gpucache.errors import Error, InvalidArgument, Unavailable
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report

_MAX_NAME_CHARS = 1024
# The server gives up before the client does, so a slow cold tier does not look like a dead shard.
_WAIT_MS = int(800 * DEFAULT_TIMEOUT_S)


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which blocks", "Given together, all must match.")
    group.add_argument("--tenant", type=_name, metavar="NAME")
    group.add_argument("--namespace", type=_name, metavar="NAME")
    group.add_argument("--model", type=_name, metavar="NAME", help="of any revision")
    group.add_argument("--all", action="store_true", help="every block of every tenant")
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)


def _name(text: str) -> str:
    # An unset shell variable must not widen a flush.
    if not 0 < len(text) <= _MAX_NAME_CHARS or any("\ud800" <= each <= "\udfff" for each in text):
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is not a name of 1 to {_MAX_NAME_CHARS} characters of UTF-8"
        )
    return text


def run(options: argparse.Namespace) -> None:
    names = (options.tenant, options.namespace, options.model)
    if options.all == any(names):
        raise InvalidArgument("give --tenant, --namespace or --model, or else --all alone")
    answers = _ask(options, messages.Flush(*names, _WAIT_MS))
    done = {name: each for name, each in answers.items() if not isinstance(each, Error)}
    failed = {name: str(each) for name, each in answers.items() if isinstance(each, Error)}
    flushed = {name: each.flushed_blocks or 0 for name, each in done.items()}
    report = {
        "flushed_blocks": sum(flushed.values()),
        "cold": any(each.cold for each in done.values()),
        "shards": flushed,
        "failed": failed,
    }
    if options.json or done:
        print(json.dumps(report) if options.json else _in_words(report), flush=True)
    if failed:
        raise Unavailable(
            f"not flushed on {', '.join(failed):.200} ({next(iter(failed.values()))}); "
            "run this again when every shard answers"
        )


def _ask(options: argparse.Namespace, request: messages.Flush) -> dict[str, Status | Error]:
    if (location := operating.directory_named(options)) is None:
        with operating.connected(options) as server:
            status = operating.ask(server, request)
        return {status.address: status}
    directory = open_directory(location)
    with operating.quiet():
        calls = [(member, request) for member in published(directory).shards]
        began_at = time.monotonic()
        answers = ask_shards(calls, directory, options.credentials).items()
    # A member that was flushed longer ago than that may have copied blocks from one that was not.
    is_late = time.monotonic() - began_at > messages.FLUSH_BAR_S
    if is_late and len(calls) > 1 and not any(isinstance(each, Error) for _, each in answers):
        raise Unavailable(f"the shards took over {messages.FLUSH_BAR_S} s to flush; run this again")
    return {name: each if isinstance(each, Error) else from_report(each) for name, each in answers}


def _in_words(report: dict[str, Any]) -> str:
    line = f"Flushed {report['flushed_blocks']:,} blocks from memory"
    if (shards := len(report["shards"]) + len(report["failed"])) > 1:
        line += f" on {len(report['shards'])} of {shards} shards"
    if report["cold"]:
        line += ", and all that match from the cold tier"
    if not report["flushed_blocks"]:
        line += ". Names must match exactly; gpucache status lists those in memory"
    return f"{line}."
