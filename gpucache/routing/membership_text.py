"""A snapshot as TOML: what people type, what a directory stores and what shards are sent."""

import re
import tomllib
from typing import Any

from gpucache.errors import ConfigError
from gpucache.routing.membership import Member, Snapshot, checked_members

FORMAT = 1
MAX_TEXT_BYTES = 512 << 10
_ENTRY = 'begin each shard with [[shard]], then name = "a" and address = "HOST:PORT"'


def to_text(snapshot: Snapshot) -> bytes:
    lines = [f"format = {FORMAT}", f"epoch = {snapshot.epoch}"]
    for member in snapshot.shards:
        lines += ["", "[[shard]]", f'name = "{member.name}"', f'address = "{member.address}"']
        lines.append(f"weight = {member.weight}")
    return "\n".join([*lines, ""]).encode()


def from_text(data: bytes, source: str) -> Snapshot:
    """A published snapshot. One that was typed without an epoch is the first."""
    epoch, members = proposal_from_text(data, source)
    return Snapshot(epoch or 1, members)


def proposal_from_text(data: bytes, source: str) -> tuple[int | None, tuple[Member, ...]]:
    """The epoch, if the text names one, and the shards."""
    try:
        table = _parse(data)
        if (found := table.get("format", FORMAT)) != FORMAT:
            raise ConfigError(
                f"it has format {found!r:.20}, and this release reads {FORMAT}; upgrade gpucache"
            )
        _refuse_unknown(table, ("format", "epoch", "shard"), f"; {_ENTRY}")
        entries = table.get("shard", [])
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise ConfigError(f"the shards are a list; {_ENTRY}")
        members = checked_members(_member(each, n) for n, each in enumerate(entries, 1))
        return Snapshot(table["epoch"], members).epoch if "epoch" in table else None, members
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_TEXT_BYTES:
        raise ConfigError(f"a snapshot has at most {MAX_TEXT_BYTES >> 10} KiB; is this one?")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise ConfigError("it is not UTF-8 text; save it as that") from None
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Spelled out, the line shows what an editor hides: a no-break space, a curly quote.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        shown = "" if "PRIVATE KEY" in text else f": {line!a:.120}"
        raise ConfigError(f"not TOML: {error}{shown}") from None


def _member(entry: dict[str, Any], number: int) -> Member:
    hint = "; move it above the first [[shard]]" if "epoch" in entry else ""
    _refuse_unknown(entry, ("name", "address", "weight"), f" in shard {number}{hint}")
    for key in ("name", "address"):
        if key not in entry:
            raise ConfigError(f"shard {number} has no {key}; {_ENTRY}")
    return Member(**entry)


def _refuse_unknown(table: dict[str, Any], known: tuple[str, ...], more: str) -> None:
    for key in table:
        if key not in known:
            raise ConfigError(f"the key {key!a:.60} is none of {', '.join(known)}{more}")
