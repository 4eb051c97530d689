"""`gpucache cluster` picks the action. Each action's parser sets `act` to its function."""

import argparse

from gpucache.cli.cluster import drain, membership, up
from gpucache.cli.cluster.bundle import command as bundle

_ACTIONS = {
    "up": ("run a fleet on this machine until it is stopped", up.configure),
    "bundle": ("write all that each machine on a list needs to be a member", bundle.configure),
    "init": ("publish a new fleet's first snapshot", membership.configure_init),
    "show": ("print the published snapshot", membership.configure_show),
    "apply": ("fence the shards, and publish the next epoch", membership.configure_apply),
    "drain": ("refuse new leases, and wait for the old ones", drain.configure),
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, (summary, configure_action) in _ACTIONS.items():
        configure_action(actions.add_parser(name, help=summary, description=summary))


def run(options: argparse.Namespace) -> None:
    options.act(options)
