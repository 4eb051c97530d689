"""The cold tier's lines in `gpucache status`."""

from collections.abc import Iterator

from gpucache.base.sizes import format_size
from gpucache.cli.operating import Report

_UNREADABLE = {
    "other_cluster": "were sealed under another key file; give every shard the same one",
    "unknown_key": "need a key that this shard's key file lacks; copy the newest file here",
    "unknown_version": "are in a later release's format",
    "other_identity": "are of tenants or contracts that this shard does not know",
    "corrupt": "are damaged",
}


def lines(cold: Report) -> Iterator[tuple[str, str]]:
    """Each with its style."""
    sizes = {name: format_size(size or 0) for name, size in cold.items() if name.endswith("_bytes")}
    for line in (
        "Cold tier {location} is {state}: {blocks:,} blocks in {packs:,} packs, {stored_bytes}"
        + (" of {limit_bytes}" if cold["limit_bytes"] else ""),
        "  {hit_blocks:,} blocks hit, {refilled_blocks:,} refilled ({refilled_bytes}); "
        "{late_gets:,} gets stopped waiting, {skipped_gets:,} skipped it",
        "  {written_blocks:,} blocks written ({written_bytes}), {queued_blocks:,} queued "
        "({queued_bytes}), {lost_blocks:,} gone before their turn",
    ):
        yield line.format_map(cold | sizes), ""
    if cold["trouble"]:
        yield f"  Now: {cold['trouble']}", "red"
    for why, count in cold["unreadable"].items():
        yield f"  {count:,} objects {_UNREADABLE.get(why, why)}", "yellow"
    for stage, causes in cold["errors"].items():
        counts = ", ".join(f"{cause} {count:,}" for cause, count in causes.items())
        yield f"  Errors at {stage}: {counts}", "yellow"
