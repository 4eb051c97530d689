"""The flags that several commands share, and how a command's error becomes its exit status."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from gpucache.base import argtypes
from gpucache.errors import Error, one_line


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a wrong flag in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)} (see {self.prog} --help)\n")


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="ADDRESS",
        help="HOST:PORT, or a fleet's snapshot path or URL; default: $GPUCACHE_ADDRESS, "
        "then the local server",
    )
    parser.add_argument(
        "--credentials",
        metavar="PATH",
        help="default: $GPUCACHE_CREDENTIALS, then the local server's",
    )


def add_state_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state-dir",
        type=argtypes.path,
        metavar="DIR",
        help="default: $GPUCACHE_STATE_DIR, then ~/.local/state/gpucache",
    )


def add_json_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(program: str, command: Callable[[], int | None]) -> int:
    """Runs a command and returns its exit status. An `Error` gives one line on stderr and 1."""
    try:
        status = command()
        sys.stdout.flush()
    except Error as mistake:
        print(f"{program}: {one_line(str(mistake))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status or 0
