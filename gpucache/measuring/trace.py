"""Reads a Mooncake-format trace: one JSON object a line, with `input_length` and `hash_ids`.

The caller's thread runs it.
"""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from gpucache.base.text_files import GZIP_MAGIC
from gpucache.errors import ConfigError

MAX_LINE_CHARS = 16 << 20
MAX_BLOCKS = 50_000_000  # The whole trace is held in memory, so its size needs a bound.


class _Line(msgspec.Struct):
    """The fields of a line that a replay uses."""

    input_length: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    hash_ids: list[int]


def read_trace(path: Path, block_tokens: int) -> list[list[int]]:
    """Returns the ids of each request's whole blocks. Any bad line raises `ConfigError`.

    Equal ids in the result stand for equal prefixes, even where the file's name a block's content.
    """
    requests, blocks = [], 0
    first_parents: dict[int, int | None] = {}
    try:
        with _opened(path) as text:
            for number in itertools.count(1):
                if not (line := text.readline(MAX_LINE_CHARS + 1)):
                    break
                try:
                    if (ids := _whole_blocks(line, block_tokens)) is None:
                        continue
                except ValueError as error:
                    why = str(error).replace("`$.", "`")
                    raise ConfigError(f"{path}, line {number}: {why}") from None
                requests.append(_chained(ids, first_parents))
                if (blocks := blocks + max(1, len(ids))) > MAX_BLOCKS:
                    raise ConfigError(f"{path} has over {MAX_BLOCKS} blocks; split it")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        why = getattr(error, "strerror", None) or str(error)
        raise ConfigError(f"cannot read the trace {path}: {why}") from None
    if not requests:
        raise ConfigError(f"{path} holds no request; a trace has one JSON object a line")
    return requests


def _chained(ids: list[int], first_parents: dict[int, int | None]) -> list[int]:
    """An id stands after the prefix with which it first came. After any other it gets a new one."""
    chain, parent = [], None
    for block in ids:
        if first_parents.setdefault(block, parent) != parent:
            block = xxhash.xxh3_128_intdigest(f"{parent} {block}".encode())
        chain.append(parent := block)
    return chain


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    """Detects gzip and UTF-16 from the first bytes without seeking, so that a pipe works too."""
    with path.open("rb") as file:
        data: Any = gzip.open(file) if file.peek(2).startswith(GZIP_MAGIC) else file  # noqa: SIM115
        is_wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Only numbers are read, so a stray byte in some other field does no harm.
        with io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8", "replace") as text:
            yield text


def _whole_blocks(line: str, block_tokens: int) -> list[int] | None:
    if len(line) > MAX_LINE_CHARS:
        raise ValueError(f"it is over {MAX_LINE_CHARS} characters; write one request a line")
    # Concatenated files can have a byte order mark at the start of any line.
    if not (line := line.lstrip("\ufeff").strip()):
        return None
    try:
        # Unlike msgspec, `json` accepts the NaN that Python may have written into another field.
        request = msgspec.convert(json.loads(line), _Line, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        why = (
            f"bad JSON at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise ValueError(
            f'{why}; write one request a line, like {{"input_length": 600, "hash_ids": [0, 1]}}'
        ) from None
    whole, rest = divmod(request.input_length, block_tokens)
    if len(request.hash_ids) not in (whole, whole + bool(rest)):
        raise ValueError(
            f"{len(request.hash_ids)} hash_ids do not fit {request.input_length} tokens at "
            f"{block_tokens} a block; give the trace's own --block-tokens"
        )
    return request.hash_ids[:whole]
