"""`gpucache cluster drain` makes one server refuse new leases, and waits for the others to end."""

import argparse
import time

from gpucache.base import argtypes
from gpucache.cli import arguments, operating
from gpucache.client.connecting import find_credentials
from gpucache.errors import ConfigError, Unavailable
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import from_report

_POLL_S = 0.25
_HOLDERS_NAMED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=_drain)
    parser.add_argument("--shard", metavar="NAME", help="which one, if the address is a fleet's")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--timeout",
        type=argtypes.count(0, 86400),
        default=60,
        metavar="SECONDS",
        help="fail if leases remain after this long; default: %(default)s",
    )
    add("--undo", action="store_true", help="grant leases again")
    add(
        "--cut-off",
        type=_holder,
        metavar="HOLDER",
        help="only give up on this stuck holder, and on every block that it has mapped",
    )
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)


def _holder(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= 2000):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is no holder's name; see gpucache status")
    return text


def _drain(options: argparse.Namespace) -> None:
    with operating.connected(_one_server(options)) as shards:
        if options.cut_off:
            report = shards.operate(messages.CutOff(options.cut_off), messages.Report)
            outcome = f"has cut off {options.cut_off}"
        elif options.undo:
            report = shards.operate(messages.Drain(draining=False), messages.Report)
            outcome = "grants leases again"
        else:
            report = _drained(shards, options.timeout)
            outcome = "is drained, and refuses new leases until --undo or a restart"
    print(report.json.decode() if options.json else f"{from_report(report).address} {outcome}")


def _one_server(options: argparse.Namespace) -> argparse.Namespace:
    """Returns the address and credentials of the one server that the options name."""
    if options.shard is None and operating.directory_named(options) is None:
        return options
    directory = open_directory(operating.directory(options))
    addresses = {member.name: member.address for member in published(directory).shards}
    if options.shard not in addresses:
        raise ConfigError(f"give --shard one of this fleet's names: {', '.join(addresses):.200}")
    credentials = find_credentials(options.credentials, directory.location)
    return argparse.Namespace(address=addresses[options.shard], credentials=credentials)


def _drained(shards: ShardedClient, timeout_s: float) -> messages.Report:
    give_up_at = time.monotonic() + timeout_s
    report = shards.operate(messages.Drain(draining=True), messages.Report)
    status = from_report(report)
    while status.leases:
        if time.monotonic() >= give_up_at:
            names = [holder.name for holder in status.holders if holder.leases]
            raise Unavailable(
                f"still draining after {timeout_s} s: {status.leases} leases remain, first "
                f"those of {', '.join(names[:_HOLDERS_NAMED])}; wait, or use --cut-off HOLDER"
            )
        time.sleep(_POLL_S)
        report = shards.operate(messages.Status(), messages.Report)
        if not (status := from_report(report)).draining:
            raise Unavailable("the drain was undone, or the server restarted; drain it again")
    return report
