"""Rewrites the tables and plots of docs/performance.md from the JSON that measure.py wrote.

python benchmarks/report.py [docs/performance.json]
"""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import targets
from groups import SWEEP_BLOCK_BYTES
from matplotlib import rc_context
from matplotlib.figure import Figure
from targets import RATES, Target

from gpucache.base.sizes import format_size
from gpucache.measuring.rows import OURS

DOCS = Path(__file__).parents[1] / "docs"
PATHS = ["GPU tier to pages", "host tier to pages", "pages to host tier"]
PATHS += ["shared get", "shared put", "TCP get", "TCP put"]
RACES = {
    "Host memory to GPU pages": ["host tier to pages, beside PegaFlow"],
    "GPU pages to host memory": ["pages to host tier, beside PegaFlow"],
    "Get over TCP": ["TCP get, beside Mooncake Store", "TCP get"],
    "Put over TCP": ["TCP put, beside Mooncake Store", "TCP put"],
}

Rows = dict[str, Any]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_spread(figure: dict[str, float], unit: str) -> str:
    low, high = number(figure["min"]), number(figure["max"])
    return f"{number(figure['median'])} {unit}" + (f" ({low}-{high})" if low != high else "")


def as_ratio(ratio: float) -> str:
    return f"{ratio:.3g}\N{MULTIPLICATION SIGN}" if ratio >= 1 else f"{ratio:.1%}".replace(".0", "")


def table(heads: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(each)} |" for each in [heads, ["---"] * len(heads), *lines])


def line(target: Target, rows: Rows) -> list[str]:
    (ours, theirs), unit = target.figures(rows), rows[target.row]["unit"]
    beside = ratio = goal = ""
    if theirs:
        beside, ratio = (
            f"{target.beside}: {with_spread(theirs, unit)}",
            as_ratio(target.ratio(rows)),
        )
    if target.goal:
        bound = f"{'over' if unit in RATES else 'under'} {number(target.goal)}"
        goal = as_ratio(target.goal) if theirs else bound
        goal += ", met" if target.is_met(rows) else ", **missed**"
    return [target.label, with_spread(ours, unit), beside, ratio, goal]


def profiles(rows: Rows, prefix: str, corner: str) -> str:
    """A column for each row whose name starts so."""
    own = {
        name.removeprefix(prefix): row["figures"] for name, row in rows.items() if prefix in name
    }
    milestones = list([*own.values()][-1])
    lines = ([each, *(number(row[each]["median"]) for row in own.values())] for each in milestones)
    return table([corner, *own], lines)


def page(text: str, results: dict[str, Any]) -> str:
    """Each part stands between two comments that name it."""
    rows, machine, heads = (
        results["rows"],
        results["machine"],
        ["Work", OURS, "Beside", "Ratio", "Target"],
    )
    parts = {
        "machine": "{gpu}, {cores} cores of {cpu}, Python {python}.".format(**machine),
        "timelines": profiles(rows, "timeline of ", "µs from the call"),
        "lanes": profiles(rows, "lanes of ", "ms for 1 GiB"),
        **{
            name: table(heads, (line(each, rows) for each in getattr(targets, name)))
            for name in ("ON_THE_GPU", "OVER_TCP", "WITHOUT_BLOCKS")
        },
    }
    between = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(between, lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", text, flags=re.DOTALL)


def by_block_size(rows: Rows) -> Figure:
    figure, sizes = Figure((8, 4.2), layout="constrained"), SWEEP_BLOCK_BYTES
    axes = figure.subplots()
    for path in PATHS:
        names = (f"{path}, 512 MiB in blocks of {format_size(each)}" for each in sizes)
        rates = [rows[name]["figures"][OURS]["median"] for name in names]
        axes.loglog(sizes, rates, "--o" if "put" in path or "to host" in path else "-o", label=path)
    axes.set_xticks(sizes, [format_size(each) for each in sizes])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="block size", ylabel="GB/s, in transfers of 512 MiB")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def beside_peers(rows: Rows) -> Figure:
    figure = Figure((8, 3.4), layout="constrained")
    for axes, (title, works) in zip(figure.subplots(2, 2).flat, RACES.items(), strict=True):
        rates = {
            name: each["median"]
            for work in works
            for name, each in rows[work]["figures"].items()
            if name not in ("ssl", "plain sockets")
        }
        names = sorted(rates, key=rates.get)
        colours = ["tab:green" if name == OURS else "darkgray" for name in names]
        axes.bar_label(axes.barh(names, [rates[n] for n in names], color=colours), fmt=" %.1f")
        axes.set_title(f"{title}, GB/s", fontsize="medium", loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def main(source: str | Path = DOCS / "performance.json") -> None:
    results, target = json.loads(Path(source).read_text()), DOCS / "performance.md"
    target.write_text(page(target.read_text(), results))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        for name, draw in [("block-sizes", by_block_size), ("peers", beside_peers)]:
            draw(results["rows"]).savefig(
                DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None}
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
