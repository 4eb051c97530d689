"""A snapshot as TOML, which people type, directories store and shards are sent. Any thread."""

from typing import Any

from gpucache.base import text_files
from gpucache.errors import ConfigError
from gpucache.membership.snapshot import Member, Snapshot, checked_members

FORMAT = 1
MAX_TEXT_BYTES = 512 << 10
_TOP_KEYS = ("format", "epoch", "shard")
_SHARD_KEYS = ("name", "address", "weight")
_ENTRY = 'begin each shard with [[shard]], then name = "a" and address = "HOST:PORT"'


def to_text(snapshot: Snapshot) -> bytes:
    lines = [f"format = {FORMAT}", f"epoch = {snapshot.epoch}"]
    for member in snapshot.shards:
        lines += ["", "[[shard]]", f'name = "{member.name}"', f'address = "{member.address}"']
        lines.append(f"weight = {member.weight}")
    return "\n".join([*lines, ""]).encode()


def from_text(data: bytes, source: str) -> Snapshot:
    """Parse a published snapshot. One that names no epoch is epoch 1."""
    epoch, members = proposal_from_text(data, source)
    return Snapshot(epoch or 1, members)


def proposal_from_text(data: bytes, source: str) -> tuple[int | None, tuple[Member, ...]]:
    """Parse an operator's file into its epoch, or None if it names none, and its shards."""
    try:
        text = text_files.decode(data, MAX_TEXT_BYTES)
        table = text_files.parse_toml(text)
        if (found := table.get("format", FORMAT)) != FORMAT:
            raise ConfigError(
                f"it has format {found!r:.20}, and this release reads {FORMAT}; upgrade gpucache"
            )
        _refuse_unknown(text, (), table, _TOP_KEYS)
        entries = table.get("shard", [])
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise ConfigError(f"the shards are a list; {_ENTRY}")
        members = checked_members(_member(text, *each) for each in enumerate(entries))
        return Snapshot(table["epoch"], members).epoch if "epoch" in table else None, members
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def _member(text: str, index: int, entry: dict[str, Any]) -> Member:
    _refuse_unknown(text, ("shard", index), entry, _SHARD_KEYS)
    for key in ("name", "address"):
        if key not in entry:
            raise ConfigError(f"shard {index + 1} has no {key}; {_ENTRY}")
    return Member(**entry)


def _refuse_unknown(
    text: str, path: text_files.KeyPath, table: dict[str, Any], known: tuple[str, ...]
) -> None:
    hints = dict.fromkeys(_SHARD_KEYS, _ENTRY)
    hints |= dict.fromkeys(_TOP_KEYS, "move it above the first [[shard]]")
    for key in table:
        if key not in known:
            raise text_files.unknown_key(text, (*path, key), known, hints.get(key, ""))
