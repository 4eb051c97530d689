"""`gpucache replay --sweep` computes and draws hit rate against capacity, with no server."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from gpucache.base.sizes import format_size
from gpucache.measuring.hit_curve import HitCurve, hit_curve

_DOUBLINGS = 10
_SHARES_OF_BEST = (0.5, 0.8, 0.9, 0.99)


def sweep(
    requests: Iterable[Sequence[int]],
    blocks: int,
    block_bytes: int | None,
    capacities: Sequence[int],
    engine_hits: Sequence[int],
) -> dict[str, Any]:
    """`capacities` are in blocks. If it is empty, they double until nothing more would hit.

    `engine_hits` has each request's hits in its engine, which the curve leaves out, or is empty.
    """
    curve = hit_curve(requests, blocks, engine_hits)
    best = len(curve.needs)

    def point(capacity: int) -> dict[str, Any]:
        return {
            "capacity_blocks": capacity,
            "capacity_bytes": block_bytes and capacity * block_bytes,
            "hit_blocks": curve.hits(capacity),
            "hit_rate": curve.hits(capacity) / max(1, blocks),
        }

    return {
        "blocks": blocks,
        "distinct_blocks": curve.distinct_blocks,
        "block_bytes": block_bytes,
        "engine_hit_blocks": sum(engine_hits),
        "engine_hit_rate": sum(engine_hits) / max(1, blocks),
        "best_hit_blocks": best,
        "best_hit_rate": best / max(1, blocks),
        "curve": [point(each) for each in sorted(set(capacities)) or _doublings(curve)],
        "enough": [
            {"share_of_best": share, **point(curve.capacity_for(math.ceil(share * best)))}
            for share in (_SHARES_OF_BEST if best else ())
        ],
    }


def draw(report: dict[str, Any]) -> None:
    console = Console(highlight=False)
    best = "With room for all, {best_hit_rate:.1%} hit."
    if report["engine_hit_blocks"]:
        best = (
            "The engines hit {engine_hit_rate:.1%} by themselves.\n"
            "With room for all, gpucache adds {best_hit_rate:.1%}. Only what it adds counts below."
        )
    title = "{blocks:,} blocks, {distinct_blocks:,} of them distinct. " + best
    console.print(title.format_map(report), "", sep="\n", soft_wrap=True)
    names = ["memory", "blocks", "hits"] if report["block_bytes"] else ["blocks", "hits"]
    columns = (Column(name, justify="right", no_wrap=True) for name in names)
    table = Table(*columns, Column(ratio=1), box=None, pad_edge=False, expand=True)
    for point in report["curve"]:
        memory = [format_size(point["capacity_bytes"])] if report["block_bytes"] else []
        bar = ProgressBar(max(1, report["best_hit_blocks"]), point["hit_blocks"])
        table.add_row(*memory, f"{point['capacity_blocks']:,}", f"{point['hit_rate']:.1%}", bar)
    console.print(table, "", width=min(console.width, 80))
    for point in report["enough"]:
        memory_ = f"{format_size(point['capacity_bytes'])}, " if report["block_bytes"] else ""
        console.print(
            f"{point['share_of_best']:.0%} of those hits need {memory_}"
            f"{point['capacity_blocks']:,} blocks"
        )


def _doublings(curve: HitCurve) -> list[int]:
    last = max(0, curve.capacity_for(len(curve.needs)) - 1).bit_length()
    return [1 << power for power in range(max(0, last - _DOUBLINGS), last + 1)]
