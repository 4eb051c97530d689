"""The cold tier's lines in `gpucache status`."""

from collections.abc import Iterator

from gpucache.base.sizes import format_size
from gpucache.transport.wire.status import ColdStatus

_UNREADABLE = {
    "other_cluster": "were sealed under another key file; give every shard the same one",
    "unknown_key": "need a key that this shard's key file lacks; copy the newest file here",
    "unknown_version": "are in a later release's format",
    "other_identity": "are of tenants or contracts that this shard does not know",
    "corrupt": "are damaged; run gpucache cold repair",
}


def lines(cold: ColdStatus) -> Iterator[tuple[str, str]]:
    """Yields each line with its style."""
    limit = f" of {format_size(cold.limit_bytes)}" if cold.limit_bytes else ""
    for line in (
        f"Cold tier {cold.location} is {cold.state}: {cold.blocks:,} blocks in {cold.packs:,} "
        f"packs, {format_size(cold.stored_bytes)}{limit}",
        f"  {cold.hit_blocks:,} blocks hit, {cold.refilled_blocks:,} refilled "
        f"({format_size(cold.refilled_bytes)}); {cold.late_gets:,} gets stopped waiting, "
        f"{cold.skipped_gets:,} skipped it",
        f"  {cold.written_blocks:,} blocks written ({format_size(cold.written_bytes)}), "
        f"{cold.queued_blocks:,} queued ({format_size(cold.queued_bytes)}), "
        f"{cold.lost_blocks:,} gone before their turn",
    ):
        yield line, ""
    yield from troubles(cold)


def troubles(cold: ColdStatus) -> Iterator[tuple[str, str]]:
    if cold.trouble:
        yield f"  Now: {cold.trouble}", "red"
    for path in cold.damaged:
        yield f"  {path} is damaged", "red"
    if cold.warning:
        yield f"  Warning: {cold.warning}", "yellow"
    if cold.flushed_packs:
        yield f"  {cold.flushed_packs:,} flushed or erased packs are yet to be deleted", "yellow"
    for why, count in cold.unreadable.items():
        yield f"  {count:,} objects {_UNREADABLE.get(why, why)}", "yellow"
    for stage, causes in cold.errors.items():
        counts = ", ".join(f"{cause} {count:,}" for cause, count in causes.items())
        yield f"  Errors at {stage}: {counts}", "yellow"
