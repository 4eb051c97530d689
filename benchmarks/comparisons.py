"""Which of measure.py's rows stand in docs/performance.md's tables, and beside what."""

from dataclasses import dataclass
from typing import Any

from gpucache.measuring.rows import OURS

BEST = "the best of fewer"
RATES = ("GB/s", "TFLOP/s", "% of the mean")


@dataclass(frozen=True, slots=True)
class Comparison:
    """One line of a table: the figure `ours` of a measured row, and the figure `beside` it."""

    label: str
    row: str
    beside: str | None = None
    ours: str = OURS

    def figures(self, rows: dict[str, Any]) -> tuple[dict[str, float], dict[str, float] | None]:
        figures = rows[self.row]["figures"]
        if self.beside == BEST:
            others = (each for name, each in figures.items() if name != self.ours)
            return figures[self.ours], max(others, key=lambda each: each["median"])
        return figures[self.ours], figures[self.beside] if self.beside else None

    def ratio(self, rows: dict[str, Any]) -> float:
        """Above 1 where gpucache is better, whether the figures are rates or times."""
        ours, theirs = self.figures(rows)
        share = ours["median"] / theirs["median"]
        return share if rows[self.row]["unit"] in RATES else 1 / share


def _as_named(row: str, beside: str | None = None) -> Comparison:
    return Comparison(row[0].upper() + row[1:], row, beside)


def _get_and_put(label: str, row: str, beside: str) -> list[Comparison]:
    return [Comparison(label.format(way), row.format(way), beside) for way in ("get", "put")]


_HOST_TIER_WAYS = ("host tier to pages", "pages to host tier")

ON_THE_GPU = [
    *(
        _as_named(f"{way}, {size} in blocks of {block}", "pinned copy")
        for size, block in [("4 GiB", "2 MiB"), ("1 GiB", "2 MiB"), ("4 GiB", "192 KiB")]
        for way in _HOST_TIER_WAYS
    ),
    _as_named("GPU tier to pages, 4 GiB in blocks of 8 MiB", "device copy"),
    _as_named("GPU tier to pages, 1 GiB in blocks of 2 MiB", "device copy"),
    *(
        Comparison(f"{way.capitalize()}, 1 GiB", f"{way}, beside PegaFlow", f"PegaFlow, {mode}")
        for way in _HOST_TIER_WAYS
        for mode in ("kernel", "direct")
    ),
    _as_named("matmuls during a load", "undisturbed"),
    _as_named("matmuls during a save", "undisturbed"),
    Comparison("First token, 32K from the host tier", "first token", "prefill", "host tier"),
    Comparison("First token, 32K from the GPU tier", "first token", "prefill", "GPU tier"),
    Comparison("First token through the transformers adapter", "first token through the adapter"),
    Comparison("The call of `load`, 512 blocks", "load holds its caller, 512 blocks"),
    Comparison("The call of `save`, 512 blocks", "save holds its caller, 512 blocks"),
    Comparison("8 ranks loading at once", "8 ranks at once", BEST),
    Comparison("The slowest of them", "slowest of 8 ranks"),
]

BY_FORM = [
    *(
        Comparison(f"{way[0].upper()}{way[1:]}, {form}", f"{way}, by form", floor, form)
        for way, floor in [
            *((each, "pinned copy") for each in _HOST_TIER_WAYS),
            ("GPU tier to pages", "device copy"),
        ]
        for form in ("unverified", "verified", "packed")
    ),
    _as_named("matmuls during a packed load", "undisturbed"),
    _as_named("matmuls during a packed save", "undisturbed"),
]

OVER_TCP = [
    *_get_and_put("Sealed {}", "TCP {}", "plain sockets"),
    *_get_and_put("Sealed {}", "TCP {}", "Valkey"),
    *_get_and_put("Sealed {}", "TCP {}", "ssl"),
    *_get_and_put("Unsealed {}", "unsealed TCP {}", "plain sockets"),
    *_get_and_put("Sealed {} while the engine runs Python", "busy TCP {}", "idle"),
    Comparison("Into GPU pages", "TCP to pages", "TCP get"),
    Comparison("64 clients getting at once", "64 clients at once", BEST),
    Comparison("The slowest of them", "slowest of 64 clients"),
]

BESIDE_MOONCAKE = _get_and_put("Sealed {}", "TCP {}, beside Mooncake Store", "Mooncake Store")

WITHOUT_BLOCKS = [
    _as_named("lookup of 512 keys", "Valkey"),
    Comparison("Lookup of one key", "lookup of 512 keys", ours="one key"),
    Comparison("The p99 of 512 keys while lanes are full", "lookup p99 with full lanes"),
    Comparison("Keys for 128K tokens in a list", "keys for 128K tokens"),
    Comparison("Keys for 128K tokens in an array", "keys for 128K tokens", ours="from an array"),
    *(
        Comparison(
            f"Index of 1,000,000: {call}, a block", f"index, {call} a block", "100,000 blocks"
        )
        for call in ("put", "lookup", "get")
    ),
    Comparison("The index's memory, a block", "index, memory a block"),
    Comparison("The index's longest pause", "index, longest pause"),
    Comparison("From start to a first hit, 64 GiB", "start with 64 GiB"),
]
