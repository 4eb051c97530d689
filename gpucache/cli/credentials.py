"""`gpucache credentials`. It works on the state directory, so the server need not be running."""

import argparse
import sys

from gpucache.cli import arguments
from gpucache.server.state import State


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    summary = "write a PEM file for a new identity, and print its path"
    issue = actions.add_parser("issue", help=summary, description=summary)
    issue.add_argument("identity", metavar="IDENTITY", help="the name that the ACL knows it by")
    issue.add_argument(
        "--state-dir",
        type=arguments.path,
        metavar="DIR",
        help="default: $GPUCACHE_STATE_DIR, then ~/.local/state/gpucache",
    )


def run(options: argparse.Namespace) -> None:
    state = State((options.state_dir or State.default().path).absolute())
    print(state.issue(options.identity))
    print(
        f'The server admits it once an [[acl]] entry has identity = "{options.identity}".',
        file=sys.stderr,
    )
