"""`gpucache flush` removes a tenant's, a namespace's, a model's or a label's blocks everywhere."""

import argparse
import contextlib
import json
import math
import time
from typing import Any

from msgspec.structs import replace

from gpucache.cli import arguments, operating
from gpucache.client.connecting import DEFAULT_TIMEOUT_S, open_shards
from gpucache.client.control_plane import ask_shards
from gpucache.errors import Error, InvalidArgument, Unavailable
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report

_MAX_NAME_CHARS = 1024
# The server gives up before the client does, so a slow cold tier does not look like a dead shard.
_WAIT_MS = int(800 * DEFAULT_TIMEOUT_S)
# The wait for deletions ends after this long with no progress. A listing shows none.
STALL_S, LISTING_S = 20.0, 300.0
_POLL_RANGE_S = (0.05, 2.0)


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which blocks", "Given together, all must match.")
    group.add_argument("--tenant", type=_name, metavar="NAME")
    group.add_argument("--namespace", type=_name, metavar="NAME")
    group.add_argument("--model", type=_name, metavar="NAME", help="of any revision")
    group.add_argument("--label", type=_name, metavar="TEXT", help="with --tenant alone")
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
    if options.label and (options.all or not names[0] or any(names[1:])):
        raise InvalidArgument("--label needs --tenant, and takes no other choice of blocks")
    if options.all == any(names):
        raise InvalidArgument("give --tenant, --namespace or --model, or else --all alone")
    if options.label:
        answers = _erase(options)
    else:
        answers = _flush(options, messages.Flush(*names, _WAIT_MS))
    done = {name: each for name, each in answers.items() if not isinstance(each, Error)}
    failed = {name: str(each) for name, each in answers.items() if isinstance(each, Error)}
    flushed = {name: each.flushed_blocks or 0 for name, each in done.items()}
    has_cold = any(each.cold for each in done.values())
    undeleted = _await_deletions(options) if has_cold and not failed else None
    report = {
        "flushed_blocks": sum(flushed.values()),
        "cold": has_cold,
        "cold_deleted": has_cold and not (failed or undeleted),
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
    if undeleted:
        raise Unavailable(
            f"the blocks hit no more, but their packs are not all deleted yet: {undeleted}; the "
            "shards keep trying, and gpucache status shows how far they are"
        )


def _erase(options: argparse.Namespace) -> dict[str, Status | Error]:
    """The statuses count each shard's erased blocks as a flush's do."""

    def erased_blocks(status: Status | Error) -> int:
        own = None if isinstance(status, Error) else status.tenants.get(options.tenant)
        return own.erased_blocks if own else 0

    before = _ask(options, messages.Status())
    with operating.quiet():
        address = operating.directory_named(options) or options.address
        with contextlib.closing(open_shards(address, options.credentials)) as shards:
            erasure = shards.erase(options.label, options.tenant)
    if erasure.faults:
        raise Unavailable(
            f"the erasure is not confirmed ({erasure.faults[0]}); run this again when every shard "
            "answers"
        )
    return {
        name: each
        if isinstance(each, Error)
        else replace(each, flushed_blocks=erased_blocks(each) - erased_blocks(before[name]))
        for name, each in _ask(options, messages.Status()).items()
    }


def _flush(options: argparse.Namespace, request: messages.Flush) -> dict[str, Status | Error]:
    began_at, answers = time.monotonic(), _ask(options, request)
    # A member that was flushed longer ago than that may have copied blocks from one that was not.
    is_late = time.monotonic() - began_at > messages.FLUSH_BAR_S
    if is_late and len(answers) > 1 and not any(isinstance(e, Error) for e in answers.values()):
        raise Unavailable(f"the shards took over {messages.FLUSH_BAR_S} s to flush; run this again")
    return answers


def _await_deletions(options: argparse.Namespace) -> str | None:
    """Waits until no shard knows of a flushed pack. Returns what is wrong if they stop short."""
    least, progress_at, pause_s = (math.inf, math.inf), time.monotonic(), _POLL_RANGE_S[0]
    while True:
        answers = _ask(options, messages.Status()).values()
        troubles = [str(each) for each in answers if isinstance(each, Error)]
        colds = [each.cold for each in answers if not isinstance(each, Error) and each.cold]
        unlisted = len(troubles) + sum(not each.flush_is_listed for each in colds)
        packs = max((each.flushed_packs for each in colds), default=0)
        if not (unlisted or packs):
            return None
        troubles += [each.trouble for each in colds if each.trouble]
        if (unlisted, packs) < least:
            least, progress_at = (unlisted, packs), time.monotonic()
        elif time.monotonic() - progress_at > (LISTING_S if unlisted and not troubles else STALL_S):
            return troubles[0] if troubles else f"{packs:,} are left"
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, _POLL_RANGE_S[1])


def _ask(options: argparse.Namespace, request: messages.Message) -> dict[str, Status | Error]:
    if (location := operating.directory_named(options)) is None:
        with operating.connected(options) as server:
            status = operating.ask(server, request)
        return {status.address: status}
    directory = open_directory(location)
    with operating.quiet():
        calls = [(member, request) for member in published(directory).shards]
        answers = ask_shards(calls, directory, options.credentials).items()
    return {name: each if isinstance(each, Error) else from_report(each) for name, each in answers}


def _in_words(report: dict[str, Any]) -> str:
    line = f"Flushed {report['flushed_blocks']:,} blocks from memory"
    if (shards := len(report["shards"]) + len(report["failed"])) > 1:
        line += f" on {len(report['shards'])} of {shards} shards"
    if report["cold"]:
        line += ", and all that match from the cold tier"
    if not report["flushed_blocks"]:
        line += ". Names must match exactly; gpucache status lists those in memory, but no label"
    return f"{line}."
