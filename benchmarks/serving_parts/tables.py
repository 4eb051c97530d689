"""Runs as Markdown: a table for each kind of figure, and what they were measured on. No I/O."""

import statistics
from collections.abc import Iterator

from .figures import Figures
from .gil import Profile
from .link import Rates
from .results import Column, Run
from .sizes import GIB

_TOP_FRAMES = 15
TABLES = {
    "Speed": {"first_token_ms": "ms", "requests_per_s": "requests/s"},
    "First token under load": {
        "first_token_p50_ms": "median, ms",
        "first_token_p99_ms": "99th percentile, ms",
    },
    "Gap between output tokens": {"gap_p50_ms": "median, ms", "gap_p99_ms": "99th percentile, ms"},
    "Hits and saves": {
        "hit_percent": "% of prompt tokens not computed",
        "saved_percent": "% saved of the blocks that the server lacked",
        "packing_ratio": "times as many blocks in the same memory",
        "fetched_percent": "% of blocks fetched from the other member",
        "gpu_tier_percent": "% of loaded blocks from the GPU tier",
    },
    "Use of the link": {
        "kept_gb_per_s": "GB/s of blocks that were kept",
        "link_kept_percent": "% of the way up that carried blocks that were kept",
        "link_up_percent": "% of the way up that carried anything",
        "link_down_percent": "% of the way down that carried anything",
    },
}


def render(runs: list[Run]) -> str:
    parts = ["\n".join(_setting(runs))]
    columns = [
        (_heading(column, f"run {number}" if len(runs) > 1 else ""), column)
        for number, run in enumerate(runs, 1)
        for column in run.columns.values()
    ]
    rows = {name: title for run in runs for name, title in run.rows.items()}
    for heading, units in TABLES.items():
        if text := table(rows, columns, units):
            parts += [f"### {heading}", text]
    if links := [f"- {text}: {_rates(each.link)}" for text, each in columns if each.link]:
        parts += ["### The link's rate, by plain sockets", "\n".join(links)]
    for text, column in columns:
        for row, profile in column.profiles.items():
            parts += [f"### The engine's GIL: {text}; {rows[row]}", *_profile(profile)]
    if checks := [f"- {text}: {said}" for text, each in columns if (said := _checks(each))]:
        parts += ["### Checks", "\n".join(checks)]
    return "\n\n".join(parts) + "\n"


def table(
    rows: dict[str, str],
    columns: list[tuple[str, Column]],
    units: dict[str, str],
    *,
    with_spread: bool = True,
) -> str:
    """A line for each row and each figure in `units`. It is empty if none of them was measured."""
    lines = [
        [f"{title} ({unit})", *cells]
        for row, title in rows.items()
        for figure, unit in units.items()
        if any(cells := [_cell(c.repeats.get(row, []), figure, with_spread) for _, c in columns])
    ]
    return _markdown(["Work", *(text for text, _ in columns)], lines)


def _markdown(header: list[str], lines: list[list[str]]) -> str:
    whole = [header, ["---"] * len(header), *lines] if lines else []
    return "\n".join(f"| {' | '.join(line)} |" for line in whole)


def _heading(column: Column, run_name: str) -> str:
    notes = [each for each in (run_name, "**FAILED**" if column.failures() else "") if each]
    return f"{column.title} ({', '.join(notes)})" if notes else column.title


def _cell(repeats: list[Figures], figure: str, with_spread: bool) -> str:
    values = [each[figure] for each in repeats if figure in each]
    if not values:
        return ""
    least, median, most = map(_number, (min(values), statistics.median(values), max(values)))
    return f"{median} ({least} to {most})" if with_spread and least != most else median


def _number(value: float) -> str:
    """At least three significant digits, from 1 upwards."""
    return f"{value:,.{2 if 0 < value < 9.995 else 1 if 0 < value < 99.95 else 0}f}"


def _rates(link: Rates) -> str:
    up, down = (_number(each / 1e9) for each in (link.up_bytes_per_s, link.down_bytes_per_s))
    return f"{up} GB/s up to the server, and {down} GB/s down"


def _profile(profile: Profile) -> Iterator[str]:
    def percent(count: int) -> str:
        return _number(100 * count / max(1, profile.samples))

    yield (
        f"gpucache held it in {percent(profile.our_samples)}% of the {profile.samples:,} samples "
        f"in which it was held. {profile.failed_samples:,} more samples could not be read."
    )
    for title, counts in [("Outermost", profile.by_entry), ("Innermost", profile.by_frame)]:
        top = list(counts.items())[:_TOP_FRAMES]
        if lines := [[f"`{frame}`", percent(count)] for frame, count in top]:
            yield _markdown([f"{title} frame of gpucache", "% of samples"], lines)


def _checks(column: Column) -> str:
    if failures := column.failures():
        return "; ".join(" ".join(each.split()) for each in failures)
    names = "; ".join(each.name for each in column.findings)
    return f"passed ({names})" if names else ""


def _setting(runs: list[Run]) -> Iterator[str]:
    model, sizes, engine_args = runs[0].model, runs[0].sizes, runs[0].engine_args
    weights = "random weights" if model.is_random else "its own weights"
    yield f"{model.name} with {weights} in {model.dtype}, vLLM {model.vllm}, torch {model.torch}."
    if engine_args:
        yield f"More engine arguments: `{engine_args}`."
    yield (
        f"vLLM's own cache has {_size(sizes.kv_bytes)} ({sizes.kv_tokens:,} tokens), and each "
        f"connector has {_size(sizes.host_bytes)} on the host. The GPU tier and the resident cache "
        f"have {_size(sizes.gpu_tier_bytes)} more on the GPU, so compare those with each other."
    )
    yield "A figure is the median of its repeats, followed by the least and the greatest."
    if too_long := list(dict.fromkeys(name for run in runs for name in run.rows_too_long)):
        names = ", ".join(too_long)
        most = f"{sizes.request_tokens:,} tokens"
        yield f"Left out, for lack of room or as a request has at most {most}: {names}."
    if len({run.machine.boot_id for run in runs}) > 1:
        yield "The runs were made on different machines, so compare figures only within a run."
    yield ""
    for number, run in enumerate(runs, 1):
        machine, gpu = run.machine, run.machine.gpu
        card = f"{gpu.name} (driver {gpu.driver})" if gpu else "no GPU"
        yield (
            f"- Run {number}, {run.started}: {card}, {machine.cores} cores of {machine.cpu}; "
            f"repeats: {run.repeats}."
        )


def _size(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.3g} GiB" if size_bytes >= GIB else f"{size_bytes >> 20} MiB"
