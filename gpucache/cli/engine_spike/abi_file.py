"""Reads an integrator's ABI file: a JSON object of a contract's fields, as a person types it."""

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from gpucache.base import text_files
from gpucache.contract import EngineBlockContract
from gpucache.errors import ConfigError, InvalidArgument

MAX_FILE_BYTES = 1 << 20
_FIELDS = {each.name: each for each in dataclasses.fields(EngineBlockContract) if each.init}
_NAMES = [*_FIELDS, "block_bytes"]


def read_abi(path: Path) -> EngineBlockContract:
    try:
        with path.open("rb") as file:
            text = text_files.decode(file.read(MAX_FILE_BYTES + 1), MAX_FILE_BYTES)
        return _contract(_parsed(text))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ConfigError, InvalidArgument) as mistake:
        raise ConfigError(f"{path}: {mistake}") from None


def _parsed(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=_each_once)
    except InvalidArgument:
        raise
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"line {error.lineno}, column {error.colno}: {error.msg}; write plain JSON, with "
            "straight double quotes and no comments or trailing commas"
        ) from None
    except (ValueError, RecursionError):
        raise InvalidArgument("a value is too long or too deeply nested for a contract") from None
    if not isinstance(fields, dict):
        raise InvalidArgument("it must hold one JSON object, of a contract's fields")
    for name in fields:
        if name not in _NAMES:
            raise text_files.unknown_key(text, [name], _NAMES, parse=json.loads)
    return fields


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InvalidArgument(f"{name!r:.60} is given {count} times; keep one")
    return dict(pairs)


def _contract(given: dict[str, Any]) -> EngineBlockContract:
    fields = {name: _typed(name, value) for name, value in given.items() if value is not None}
    missing = [
        name
        for name, field in _FIELDS.items()
        if name not in fields and field.default is field.default_factory is dataclasses.MISSING
    ]
    if missing:
        raise InvalidArgument(f"it lacks {', '.join(missing)}")
    block_bytes = fields.pop("block_bytes", None)
    contract = EngineBlockContract(**fields)
    if block_bytes not in (None, contract.block_bytes):
        raise InvalidArgument(
            f"block_bytes is {block_bytes!r:.40}, but the other fields make {contract.block_bytes}"
        )
    return contract


def _typed(name: str, value: Any) -> Any:
    if name == "layer_bytes" and isinstance(value, list):
        return list(map(_count, value))
    return _count(value) if name == "block_bytes" or _FIELDS[name].type is int else value


def _count(value: Any) -> Any:
    """Converts 16.0 and "16" to 16, and leaves anything else for the contract to refuse."""
    is_digits = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20
    return int(value) if is_digits or (isinstance(value, float) and value.is_integer()) else value
