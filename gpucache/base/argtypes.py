"""Types for argparse: sizes, paths and bounded counts, as people type them. Main thread."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from gpucache.base.sizes import parse_size
from gpucache.errors import Error


def size(text: str) -> int:
    try:
        return parse_size(text)
    except Error as mistake:
        raise argparse.ArgumentTypeError(str(mistake)) from None


def path(text: str) -> Path:
    # An unset shell variable gives empty text, which Path would take for the working directory.
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (
            text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most
        ):
            raise argparse.ArgumentTypeError(
                f"{text!r:.40} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse
