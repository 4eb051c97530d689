"""`gpucache credentials`. It works on the state directory, so no server need be running."""

import argparse
import sys

from gpucache.cli import arguments
from gpucache.server.state import State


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
    shard = add("issue-shard", "write a PEM file for a shard, and print its path", _issue_shard)
    shard.add_argument("name", metavar="NAME", help="its name in the fleet")


def run(options: argparse.Namespace) -> None:
    options.act(State((options.state_dir or State.default().path).absolute()), options)


def _init(state: State, _: argparse.Namespace) -> None:
    with state.locked():
        state.make_authority()
    print(state.credentials_file())


def _issue(state: State, options: argparse.Namespace) -> None:
    print(state.issue(options.identity))
    print(
        f'The server admits it once an [[acl]] entry has identity = "{options.identity}".',
        file=sys.stderr,
    )


def _issue_shard(state: State, options: argparse.Namespace) -> None:
    print(state.issue_shard(options.name))
    print("Copy it to the shard's machine, for gpucache-server --credentials.", file=sys.stderr)
