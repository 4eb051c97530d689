"""Rewrites the tables and plots of docs/performance.md, and the README's table, from the JSON
that measure.py wrote and from docs/serving*.json, which serving.py wrote.

python benchmarks/report.py [docs/performance.json]
"""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import comparisons
from comparisons import Comparison
from groups import SWEEP_BLOCK_BYTES
from matplotlib import rc_context
from matplotlib.figure import Figure
from serving_parts import results as serving_results
from serving_parts import tables as serving_tables

from gpucache.base.sizes import format_size
from gpucache.measuring.rows import OURS

DOCS = Path(__file__).parents[1] / "docs"
PATHS = ["GPU tier to pages", "host tier to pages", "pages to host tier"]
PATHS += ["shared get", "shared put", "TCP get", "TCP put"]
RACES = {
    "Host memory to GPU pages": ["host tier to pages, beside PegaFlow"],
    "GPU pages to host memory": ["pages to host tier, beside PegaFlow"],
    "Get over TCP": ["TCP get"],
    "Put over TCP": ["TCP put"],
}

Rows = dict[str, Any]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_spread(figure: dict[str, float], unit: str) -> str:
    low, high = number(figure["min"]), number(figure["max"])
    return f"{number(figure['median'])} {unit}" + (f" ({low}-{high})" if low != high else "")


def as_ratio(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def table(heads: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(each)} |" for each in [heads, ["---"] * len(heads), *lines])


def line(comparison: Comparison, rows: Rows) -> list[str]:
    (ours, theirs), unit = comparison.figures(rows), rows[comparison.row]["unit"]
    beside = f"{comparison.beside}: {with_spread(theirs, unit)}" if theirs else ""
    ratio = as_ratio(comparison.ratio(rows)) if theirs else ""
    return [comparison.label, with_spread(ours, unit), beside, ratio]


def inside_vllm() -> dict[str, str]:
    runs = serving_results.read(DOCS / "serving.json")
    small = serving_results.read(DOCS / "serving-small.json")
    paths = serving_results.read(DOCS / "serving-paths.json")
    tier = serving_results.read(DOCS / "serving-tier.json")
    packing = serving_results.read(DOCS / "serving-packing.json")
    members = serving_results.read(DOCS / "serving-members.json")
    pairs = serving_results.read(DOCS / "serving-pairs.json")
    speed, rows = serving_tables.TABLES["Speed"], runs[0].rows
    short = {name: title.partition(":")[0] for name, title in rows.items()}
    chats = {name: title for name, title in short.items() if name.startswith("chats")}
    under_load = {name: title for name, title in short.items() if not name.startswith("first")}
    waits = {"first_token_p50_ms": "median first token, ms", "gap_p99_ms": "p99 gap, ms"}
    shares = {"hit_percent": "% hit", "saved_percent": "% saved"}

    def of(*names: str, among: list[Any] = runs) -> list[Any]:
        found = {name: (c.title, c) for run in among for name, c in run.columns.items()}
        return [found[name] for name in names]

    peers, table_of = of("none", "offloading", "simple", "shared"), serving_tables.table
    return {
        "SERVING_HEADLINE": table_of(short, peers, speed, with_spread=False),
        "SERVING_SPEED": table_of(rows, peers, speed),
        "SERVING_WAITS": table_of(under_load, peers, waits, with_spread=False),
        "SERVING_SMALL": table_of(small[0].rows, of("none", "shared", among=small), speed),
        "SERVING_MEMBERS": table_of(members[0].rows, of("none", "members", among=members), speed),
        "SERVING_PAIRS": table_of(pairs[0].rows, of(*pairs[0].columns, among=pairs), speed),
        "SERVING_PACKING": table_of(short, of("shared-raw", "shared", among=packing), speed),
        "SERVING_GPU_TIER": table_of(
            chats, of("resident", "gpu-tier-raw", "gpu-tier", among=tier), speed
        ),
        "SERVING_TCP": table_of(short, of("none", "tcp", "tcp-slow", among=paths), speed),
        "SERVING_TCP_SHARES": table_of(
            under_load, of("tcp", "tcp-slow", among=paths), shares, with_spread=False
        ),
    }


def page(text: str, results: dict[str, Any]) -> str:
    """Replaces each part of the page that stands between `<!-- NAME -->` and `<!-- end -->`."""
    mooncake = json.loads((DOCS / "mooncake.json").read_text())
    rows, heads = mooncake["rows"] | results["rows"], ["Work", OURS, "Beside", "Ratio"]
    machine = "They ran on an {gpu}, with {cores} cores of {cpu} and Python {python}."
    parts = {
        "machine": machine.format(**results["machine"]),
        **inside_vllm(),
        **{
            name: table(heads, (line(each, rows) for each in getattr(comparisons, name)))
            for name in ("ON_THE_GPU", "BY_FORM", "OVER_TCP", "BESIDE_MOONCAKE", "WITHOUT_BLOCKS")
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
    results = json.loads(Path(source).read_text())
    for target in (DOCS / "performance.md", DOCS.parent / "README.md"):
        target.write_text(page(target.read_text(), results))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        for name, draw in [("block-sizes", by_block_size), ("peers", beside_peers)]:
            draw(results["rows"]).savefig(
                DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None}
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
