"""Small files as people write and save them: configs, snapshots, ABI files. No I/O. Any thread.

A mistake is a ConfigError, to which the caller adds the file's name.
"""

import bisect
import difflib
import gzip
import io
import json
import re
import tomllib
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gpucache.base.sizes import format_size
from gpucache.errors import ConfigError

GZIP_MAGIC = b"\x1f\x8b"
MAX_DEPTH = 32
_MAX_KEY_CHARS = 80  # An unknown key is cut to this length before it is shown or searched for.
_MAX_OCCURRENCES = 256  # Each doubling of this limit costs `_line_of` one more parse.

# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)
_TOO_DEEP = f"its keys and lists are nested more than {MAX_DEPTH} deep"

KeyPath = Sequence[str | int]


def decode(data: bytes, most_bytes: int) -> str:
    """Returns the text of a file that is plain or gzipped, in any UTF, with any line ends.

    The caller reads up to one byte more than `most_bytes`, so that a longer file is noticed.
    """
    try:
        if data.startswith(GZIP_MAGIC) and len(data) <= most_bytes:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most_bytes + 1)
        if len(data) > most_bytes:
            raise ConfigError(
                f"it may have at most {format_size(most_bytes)}; is it the right file?"
            )
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except (OSError, EOFError, zlib.error):
        raise ConfigError("it is gzipped, and damaged or cut short; copy it again") from None
    except UnicodeError:
        raise ConfigError("it is not Unicode text; save it as UTF-8") from None


def parse_toml(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise ConfigError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        # The line is shown escaped, since an editor hides a no-break space or a curly quote.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        shown = "" if "PRIVATE KEY" in text else f": {line!a:.120}"
        raise ConfigError(f"not TOML: {error!s:.200}{shown}") from None
    _check_bounds(table, MAX_DEPTH)
    return table


def unknown_key(
    text: str,
    path: KeyPath,
    known: Collection[str],
    cure: str = "",
    parse: Callable[[str], Any] = tomllib.loads,
) -> ConfigError:
    """Returns the error for the key at the end of `path`, with its line number.

    The message ends with `cure`, or else suggests the nearest of the `known` keys.
    """
    key = str(path[-1])[:_MAX_KEY_CHARS]
    near = difflib.get_close_matches(key.lower(), known, 1)
    cure = cure or (f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(known)}")
    line = _line_of(text, path, key, parse)
    return ConfigError(f"{f'line {line}: ' if line else ''}unknown key {key!a}; {cure}")


def _check_bounds(value: Any, depth_left: int) -> None:
    """Refuses huge numbers and deep nesting, which Python could not even print in a message."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ConfigError("a number has more than TOML's 64 bits")
    if isinstance(value, dict | list):
        if not depth_left:
            raise ConfigError(_TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _check_bounds(inner, depth_left - 1)


def _line_of(text: str, path: KeyPath, key: str, parse: Callable[[str], Any]) -> int | None:
    """Returns the number of the line that defines the key at `path`, if it can be found.

    The parsers report no positions, and the same word may be a valid key in another table. This
    renames all occurrences after a given one and parses again. The first occurrence for which
    `path` still exists is the key.
    """
    word = re.compile(rf"""(?<![\w-]){re.escape(key)}(?=["']?\s{{0,80}}[=:.\]])""")
    ends = [found.end() for found in word.finditer(text)][:_MAX_OCCURRENCES]

    def is_there(end: int) -> bool:
        try:
            value = parse(text[:end] + word.sub(r"\g<0>-renamed", text[end:]))
            for step in path:
                value = value[step]
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        return True

    first = bisect.bisect_left(ends, True, key=is_there)
    return text.count("\n", 0, ends[first]) + 1 if first < len(ends) else None
