"""`gpucache status --watch`: a line a shard, with its rates, redrawn until it is interrupted."""

import argparse
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from rich.console import Console, Group, RenderableType
from rich.live import Live

from gpucache.base.sizes import format_size
from gpucache.cli import operating, screen
from gpucache.cli.status import misses
from gpucache.cli.status.fleet import ShardAnswer, ask_fleet, memory_of
from gpucache.errors import Error
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status

_PERIOD_S = 1.0
_POLLS_IN_A_RATE = 10
_FIGURES = ("clients", "live", "room", "quarantined", "hits", "read/s", "written/s")


@dataclass(frozen=True, slots=True)
class Poll:
    at: float
    title: str
    shards: list[ShardAnswer]


def run(options: argparse.Namespace) -> NoReturn:
    polls = deque([_poll(options)], _POLLS_IN_A_RATE + 1)  # a mistake shows before the screen does
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            if console.is_terminal:
                live.update(picture(polls[0], polls[-1]), refresh=True)
            else:
                console.print(picture(polls[0], polls[-1]), "")
            time.sleep(_PERIOD_S)
            try:
                polls.append(_poll(options))
            except Error as why:
                down = [ShardAnswer(each.name, None, str(why)) for each in polls[-1].shards]
                polls.append(Poll(time.monotonic(), polls[-1].title, down))


def _poll(options: argparse.Namespace) -> Poll:
    if operating.directory_named(options) is not None:
        fleet = ask_fleet(options)
        return Poll(time.monotonic(), fleet.title, fleet.shards)
    with operating.connected(options) as shards:
        status = operating.ask(shards, messages.Status())
    shard = ShardAnswer(status.address, status, None)
    return Poll(time.monotonic(), f"gpucache {status.version}", [shard])


def picture(first: Poll, last: Poll) -> RenderableType:
    """Rates are over the time between the two."""
    before = {shard.name: shard.status for shard in first.shards}
    elapsed_s = last.at - first.at
    rows, all_levels, all_counts = [], Counter[str](), Counter[str]()
    for shard in last.shards:
        if (status := shard.status) is None:
            rows.append([shard.name, "no answer"])
            continue
        levels, counts = _levels(status), _counts(status)
        # A shard that restarted meanwhile has counted from nothing.
        if (old := before.get(shard.name)) and old.generation == status.generation:
            counts -= _counts(old)
        elif status.uptime_s > elapsed_s:
            counts.clear()
        state = status.not_ready or "serving"
        rows.append([shard.name, state, *_figures(levels, counts, elapsed_s)])
        all_levels += levels
        all_counts += counts
    if len(rows) > 1:
        rows.append(["all", "", *_figures(all_levels, all_counts, elapsed_s)])
    return Group(
        screen.text(f"{last.title}; rates over {elapsed_s:.0f} s", "bold"),
        screen.table(["shard", "state"], _FIGURES, rows),
        *(screen.text(line, "yellow") for line in _remarks(last, all_counts, elapsed_s)),
    )


def _remarks(poll: Poll, counts: Counter[str], elapsed_s: float) -> Iterator[str]:
    reports = [shard.status for shard in poll.shards if shard.status]
    for shard in poll.shards:
        cold = shard.status.cold if shard.status else None
        if trouble := shard.trouble or (cold and cold.trouble):
            yield f"{shard.name}: {trouble}"
    yield from misses.explain_shards(reports)
    if reports and elapsed_s and not counts["hit"]:
        yield from misses.why_no_hits(counts)


def _levels(status: Status) -> Counter[str]:
    return Counter({"clients": status.holder_count - 1, **memory_of(status)})  # less this command


def _counts(status: Status) -> Counter[str]:
    counts = Counter[str](status.shortfalls)
    for tenant in status.tenants.values():
        counts.update(
            hit=sum(tenant.hit_blocks.values()),
            missed=sum(tenant.missed_blocks.values()),
            stored=tenant.stored_blocks,
            evicted=tenant.evicted_blocks,
            read=tenant.read_bytes,
            written=tenant.written_bytes,
        )
    return counts


def _figures(levels: Counter[str], counts: Counter[str], elapsed_s: float) -> list[str]:
    asked = counts["hit"] + counts["missed"]
    rates = (int(counts[name] / elapsed_s) if elapsed_s else 0 for name in ("read", "written"))
    return [
        f"{levels['clients']:,}",
        *(format_size(levels[name]) for name in ("live", "room", "quarantined")),
        f"{counts['hit'] / asked:.1%}" if asked else "",
        *map(format_size, rates),
    ]
