"""Sizes as people write and read them. Any thread."""

import re
from fractions import Fraction

from gpucache.errors import ConfigError

_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*+(?:([kmgt])i?)?b?\s*", re.I | re.ASCII)
_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"]


def parse_size(text: str) -> int:
    """`8G`, `8GB`, `8Gi` and `8 GiB` are all 8 * 2**30 bytes."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ConfigError(f"{text!r:.40} is not a size; write one like 512MiB or 8GiB")
    return int(Fraction(match[1]) * (1 << 10 * " kmgt".index((match[2] or " ").lower())))


def format_size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    number = f"{size_bytes / (1 << 10 * power):.2f}".rstrip("0").rstrip(".")
    return f"{number} {_UNITS[power]}"


class Size(int):
    """The type of a setting in bytes, which may be written as a number or as text like "8GiB"."""
